#pragma once

#include <cstdint>
#include <variant>

#include "samebits/view.h"

namespace samebits {

/// Integers in somebody else's memory: positions, lengths or pages. Strides count elements.
struct IndexView {
  std::variant<const std::int32_t*, const std::int64_t*> data;
  Device device;
  Dims shape;
  Dims strides = contiguous_strides(shape);
};

}  // namespace samebits
