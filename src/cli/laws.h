// Trials of the six laws.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/cases.h"

namespace samebits::cli {

struct Verdict {
  int comparisons = 0;
  std::string broken_by;  // the first comparison that failed, or nothing
};

using Devices = std::span<const Device>;

Verdict try_batch_law(std::span<const Case> cases, Devices devices);
Verdict try_rank_law(Devices devices);
Verdict try_split_law(Devices devices);
Verdict try_fusion_law(std::span<const Case> cases, Devices devices);
// These two are for devices that match the CPU.
Verdict try_device_law(std::span<const Case> cases, Devices devices);
Verdict try_release_law(std::span<const Case> cases, Devices devices);

}  // namespace samebits::cli
