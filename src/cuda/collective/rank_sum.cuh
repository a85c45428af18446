// The tree over ranks, of one pack from each.
#pragma once

#include "arith/tree.h"
#include "cuda/rowwise/row_pack.cuh"
#include "samebits/group.h"

namespace samebits::gpu {

// To or from fp32, or to the same type.
template <class To, class From, int kCount>
SAMEBITS_DEVICE Pack<To, kCount> convert(const Pack<From, kCount>& pack) {
  if constexpr (std::is_same_v<To, From>) {
    return pack;
  } else {
    return narrow<To>(widen(pack));
  }
}

// Of the 16 bytes at `offset` of each source, in Sum. Four loads are in flight at a time, and four
// ranks, then eight, are a subtree.
template <class Sum, class T>
SAMEBITS_DEVICE Pack<T> tree_of_ranks(const std::byte* const* sources, int count, int offset) {
  static_assert(kMaxWorldSize <= 16);
  using Sums = Pack<Sum, Pack<T>::kSize>;
  const auto add = [](const Sums& a, const Sums& b) { return a + b; };
  const auto four_from = [&](int first) {
    Pack<T> packs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < count) packs[i] = Pack<T>::load_aligned(sources[first + i] + offset);
    }
    Sums parts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[i] = convert<Sum>(packs[i]);
    return arith::tree(parts, count - first, add);
  };
  Sums total{};
  Sums eight{};
#pragma unroll 1
  for (int first = 0; first < count; first += 4) {
    const Sums four = four_from(first);
    eight = first % 8 == 0 ? four : eight + four;
    if (first < 8) total = eight;
  }
  return convert<T>(count > 8 ? total + eight : total);
}

template <class T>
__device__ __noinline__ Pack<T> widened_tree_of_ranks(const std::byte* const* sources, int count,
                                                      int offset) {
  return tree_of_ranks<float, T>(sources, count, offset);
}

template <class T>
SAMEBITS_DEVICE Pack<T> sum_of_ranks(const std::byte* const* sources, int count, int offset,
                                     bool widens) {
  if constexpr (sizeof(T) == 2) {
    if (widens) return widened_tree_of_ranks<T>(sources, count, offset);
  }
  return tree_of_ranks<T, T>(sources, count, offset);
}

}  // namespace samebits::gpu
