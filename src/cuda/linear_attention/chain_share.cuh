// A lane runs one chain of each dot product, and so holds that chain's elements of every vector.
#pragma once

#include "arith/delta_rule.h"
#include "cuda/common/pack.cuh"

namespace samebits::gpu::linear_attention {

using arith::kDeltaChains;
using arith::kDeltaRun;

inline constexpr int kRuns = kLargestDeltaHead / (kDeltaChains * kDeltaRun);
using ChainShare = arith::Values<kRuns * kDeltaRun>;

// Where one of a chain's runs begins.
SAMEBITS_DEVICE int first_of_run(int chain, int run) {
  return (run * kDeltaChains + chain) * kDeltaRun;
}

template <class T>
using Run = Pack<T, kDeltaRun>;

// Rounds value(0) to value(kDeltaRun - 1). A NaN that the GPU has computed is the one wanted.
template <class T, class Value>
SAMEBITS_DEVICE void store_run(T* to, Value value) {
  const auto pair = [&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return arith::Pair<float>{value(i), value(i + 1)};
    } else {
      return arith::narrow_pair<T>(value(i), value(i + 1));
    }
  };
  Run<T>{{pair(0), pair(2)}}.store_aligned(to);
}

}  // namespace samebits::gpu::linear_attention
