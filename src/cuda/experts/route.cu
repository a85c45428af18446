// The router: a warp takes a token, and lane i the experts i, i + 32 and so on.
#include "arith/tree.h"
#include "cuda/common/warp.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {
namespace {

static_assert(kMaxChoices <= 32, "a lane keeps a choice");

// An expert that does not exist has the logit -infinity.
template <int kEach>
SAMEBITS_DEVICE arith::Softmax softmax_of(const float (&logits)[kEach]) {
  float largest = -INFINITY;
#pragma unroll
  for (const float logit : logits) largest = arith::Larger{}(largest, logit);
  largest = over_warp(largest, arith::Larger{});
  float subtrees[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    subtrees[i] = over_warp(arith::softmax_term(logits[i], largest), arith::Plus{});
  }
  return {largest, arith::tree(subtrees, kEach, arith::Plus{})};
}

// The best expert of those whose keys are left, which it takes away.
template <int kEach>
SAMEBITS_DEVICE int take_best(std::uint32_t (&keys)[kEach]) {
  std::uint32_t key = 0;
#pragma unroll
  for (const std::uint32_t own : keys) key = greater(key, own);
  key = __reduce_max_sync(~0U, key);
  int best = kMaxExperts;
#pragma unroll
  for (int i = kEach - 1; i >= 0; --i) best = keys[i] == key ? i * 32 + lane() : best;
  best = __reduce_min_sync(~0U, best);
#pragma unroll
  for (int i = 0; i < kEach; ++i) keys[i] = i * 32 + lane() == best ? 0 : keys[i];
  return best;
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteProblem p) {
  const std::int64_t token = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const auto logit_of = [&](int expert) {
    return arith::widen(static_cast<const T*>(p.logits.data)[p.logits.at(token, expert)]);
  };
  overlap_with_neighbours();
  if (token >= p.tokens) return;
  float logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    logits[i] = i * 32 + lane() < p.experts ? logit_of(i * 32 + lane()) : -INFINITY;
  }
  const arith::Softmax softmax =
      p.router.scoring == Scoring::kSoftmax ? softmax_of(logits) : arith::Softmax{};
  std::uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    keys[i] = i * 32 + lane() < p.experts ? p.key(logits[i], i * 32 + lane(), softmax) : 0;
  }
  int own = 0;
  for (int choice = 0; choice < p.k; ++choice) {
    const int best = take_best(keys);
    if (choice == lane()) own = best;
  }
  const bool has_one = lane() < p.k;
  const float score = has_one ? p.router.score(logit_of(own), softmax) : 0.0F;
  const float total = over_warp(score, arith::Plus{});
  if (!has_one) return;
  p.choices[token * p.k + lane()] = own;
  p.weights[token * p.k + lane()] = arith::narrow<float>(p.router.weight(score, total));
}

}  // namespace

void run(const Gpu& gpu, const RouteProblem& p, Stream stream) {
  const auto kernel = with_float(p.logits.dtype, [&]<class T>(T) {
    if (p.experts <= 4 * 32) return &route<T, 4>;
    return p.experts <= 16 * 32 ? &route<T, 16> : &route<T, kMaxExperts / 32>;
  });
  launch(gpu, "route", kernel, ceil_div(p.tokens, kWarps), p, stream);
}

}  // namespace samebits::gpu::experts
