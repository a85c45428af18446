// How a quantized tensor's scales are laid over its values.
#pragma once

#include <cstdint>

#include "arith/portable.h"
#include "samebits/quantize.h"

namespace samebits {

// A band is the rows that share the scales of Scheme::kBlock.
inline constexpr int kBandShift = 7;
inline constexpr int kBandRows = 1 << kBandShift;
inline constexpr int kGroupShift = 7;
inline constexpr int kGroupColumns = 1 << kGroupShift;
inline constexpr int kMxfp8Shift = 5;
inline constexpr int kMxfp8Columns = 1 << kMxfp8Shift;

SAMEBITS_HD constexpr bool has_one_scale(Scheme scheme) {
  return scheme == Scheme::kStatic || scheme == Scheme::kTensor;
}

// Whether the scale changes along a row.
SAMEBITS_HD constexpr bool has_groups(Scheme scheme) {
  return !has_one_scale(scheme) && scheme != Scheme::kToken;
}

// Column c is in group c >> group_shift.
SAMEBITS_HD constexpr int group_shift(Scheme scheme) {
  return scheme == Scheme::kMxfp8 ? kMxfp8Shift : has_groups(scheme) ? kGroupShift : 62;
}

// The scales of a matrix. A stride is 0 where all share one.
struct Scales {
  const void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t group_stride = 0;
  int row_shift = 0;  // kBandShift for blocks

  template <class T>
  SAMEBITS_HD T at(std::int64_t row, std::int64_t group) const {
    return static_cast<const T*>(data)[(row >> row_shift) * row_stride + group * group_stride];
  }
};

}  // namespace samebits
