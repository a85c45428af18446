// A weight of 0 would not keep an infinity or a NaN from a query that does not see its key. So in a
// tile that some query sees only in part, those values become zeros, and their keys are noted.
#pragma once

#include "cuda/attention/work.h"
#include "cuda/common/pack.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

struct alignas(16) SpoiledKeys {
  static constexpr int kWords = kTileKeys / 32;

  std::uint32_t bits[kWords];

  SAMEBITS_DEVICE void add(int key) { atomicOr(bits + key / 32, 1U << key % 32); }
  SAMEBITS_DEVICE bool has(int key) const { return (bits[key / 32] >> key % 32 & 1) != 0; }
  SAMEBITS_DEVICE bool any() const { return (bits[0] | bits[1] | bits[2] | bits[3]) != 0; }

  SAMEBITS_DEVICE bool any_of(KeySpan keys) const {
    bool found = false;
#pragma unroll 1
    for (int key = keys.first; key < keys.end; ++key) found |= has(key);
    return found;
  }
};

// Of each place in a pair, over `largest` and the pack.
template <class T>
SAMEBITS_DEVICE arith::Pair<T> largest_magnitudes(const Pack<T>& pack, arith::Pair<T> largest) {
  const auto& pairs = pack.pairs;
  return arith::larger_magnitudes(
      arith::larger_magnitudes(arith::larger_magnitudes(pairs[0], pairs[1]), largest),
      arith::larger_magnitudes(pairs[2], pairs[3]));
}

template <class T>
SAMEBITS_DEVICE bool are_finite(arith::Pair<T> pair) {
  return arith::is_finite(pair.low()) && arith::is_finite(pair.high());
}

// For 16 bytes of a key's vector in shared memory.
template <class T>
SAMEBITS_DEVICE void set_aside_non_finite(std::byte* chunk, int key, SpoiledKeys& spoiled) {
  if (!unlikely(!are_finite(largest_magnitudes(Pack<T>::load_aligned(chunk), {})))) return;
  spoiled.add(key);
#pragma unroll 1
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    T& value = reinterpret_cast<T*>(chunk)[i];
    if (!arith::is_finite(value)) value = T{};
  }
}

}  // namespace samebits::gpu::attention
