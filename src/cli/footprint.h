#pragma once

#include <string_view>

#include "cli/text.h"
#include "core/format.h"
#include "samebits/device.h"

namespace samebits::cli {

// The most bytes that a job holds, as reals so that no size can overflow.
struct Footprint {
  double host = 0;
  double device = 0;  // if that is a GPU

  // Throws if there is no room for `job`.
  void check(std::string_view job, const DeviceInfo& where) const {
    for (const auto& [bytes, place] : {std::pair(device, where), {host, device_info({})}}) {
      const auto free = static_cast<double>(place.free_memory);
      if (bytes <= free) continue;
      throw Error(formatted("{} needs {} of memory on {}, where {} is free", job,
                            readable_bytes(bytes), to_string(place.device), readable_bytes(free)));
    }
  }
};

}  // namespace samebits::cli
