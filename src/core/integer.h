#pragma once

#include <cstdint>

#include "arith/portable.h"

namespace samebits {

template <class T>
SAMEBITS_HD constexpr T ceil_div(T value, decltype(+value) divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SAMEBITS_HD constexpr T round_up(T value, decltype(+value) multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max take references, which device code cannot have to a host constant.
template <class T>
SAMEBITS_HD constexpr T lesser(T a, decltype(+a) b) {
  return b < a ? b : a;
}

template <class T>
SAMEBITS_HD constexpr T greater(T a, decltype(+a) b) {
  return a < b ? b : a;
}

SAMEBITS_HD bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace samebits
