// The router: a warp takes a token, and lane i the experts i, i + 32 and so on.
#include "arith/tree.h"
#include "cuda/common/warp.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {
namespace {

static_assert(kMaxExperts <= 32 * 32 && kMaxChoices <= 32, "a lane keeps a subtree, or a choice");

SAMEBITS_DEVICE arith::Softmax softmax_of(const RouteProblem& p, std::int64_t token) {
  float largest = -INFINITY;
#pragma unroll 4
  for (int expert = lane(); expert < p.experts; expert += 32) {
    largest = arith::Larger{}(largest, load_float(p.logits, token, expert));
  }
  largest = over_warp(largest, arith::Larger{});
  float subtree = 0.0F;
#pragma unroll 4
  for (int first = 0; first < p.experts; first += 32) {
    const int expert = first + lane();
    const float term =
        expert < p.experts ? arith::softmax_term(load_float(p.logits, token, expert), largest) : 0;
    const float sum = over_warp(term, arith::Plus{});
    if (first / 32 == lane()) subtree = sum;
  }
  return {largest, over_warp(subtree, arith::Plus{})};
}

// The best expert of those whose keys are left, which it takes away.
SAMEBITS_DEVICE int take_best(std::uint32_t* keys, int experts) {
  std::uint32_t key = 0;
  int own = 0;
  for (int expert = lane(); expert < experts; expert += 32) {
    if (keys[expert] <= key) continue;
    key = keys[expert];
    own = expert;
  }
  const bool leads = key == __reduce_max_sync(~0U, key);
  const int best = __reduce_min_sync(~0U, leads ? own : experts);
  if (best % 32 == lane()) keys[best] = 0;
  return best;
}

__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteProblem p) {
  extern __shared__ std::uint32_t all_keys[];
  overlap_with_neighbours();
  const std::int64_t token = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (token >= p.tokens) return;
  const arith::Softmax softmax =
      p.router.scoring == Scoring::kSoftmax ? softmax_of(p, token) : arith::Softmax{};
  std::uint32_t* keys = all_keys + threadIdx.x / 32 * p.experts;  // a lane touches only its own
  for (int expert = lane(); expert < p.experts; expert += 32) {
    keys[expert] = p.key(token, expert, softmax);
  }
  int own = 0;
  for (int choice = 0; choice < p.k; ++choice) {
    const int best = take_best(keys, p.experts);
    if (choice == lane()) own = best;
  }
  const bool has_one = lane() < p.k;
  const float score = has_one ? p.router.score(load_float(p.logits, token, own), softmax) : 0.0F;
  const float total = over_warp(score, arith::Plus{});
  if (!has_one) return;
  p.choices[token * p.k + lane()] = own;
  p.weights[token * p.k + lane()] = arith::narrow<float>(p.router.weight(score, total));
}

}  // namespace

void run(const Gpu& gpu, const RouteProblem& p, Stream stream) {
  launch(gpu, "route", route, ceil_div(p.tokens, kWarps), p, stream, kWarps * p.experts * 4);
}

}  // namespace samebits::gpu::experts
