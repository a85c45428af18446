// RoPE on the GPU, with the heads' norms before it and the write to a cache after it. A thread
// takes a few pairs of a few heads of one token, which share rotations.
#include "arith/formulas.h"
#include "arith/rotation.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "cuda/common/pack.cuh"
#include "cuda/rowwise/launch.h"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPairs = 4;
constexpr int kHeads = 4;

SAMEBITS_HD std::int64_t threads_per_head(const RopeProblem& p) {
  return ceil_div(p.pairs, kPairs);
}

SAMEBITS_HD std::int64_t threads_per_token(const RopeProblem& p) {
  return threads_per_head(p) *
         (ceil_div(p.q.heads, kHeads) + ceil_div(p.k.heads, kHeads) + ceil_div(p.v.heads, kHeads));
}

// A thread's share of one vector: the first and the second value of each of its pairs.
template <class T>
struct Halves {
  Pack<T, kPairs> x;
  Pack<T, kPairs> y;
};

// Which pairs a thread has.
class Share {
 public:
  SAMEBITS_DEVICE Share(const RopeProblem& p, std::int64_t first)
      : first_(first), pairs_(p.pairs), valid_(static_cast<int>(lesser(p.pairs - first, kPairs))) {}

  template <class T>
  SAMEBITS_DEVICE Pack<T, kPairs> load_half(const T* from, std::int64_t stride) const {
    return Pack<T, kPairs>::load(from + first_ * stride, stride, valid_);
  }

  template <class T>
  SAMEBITS_DEVICE Halves<T> load(const T* from, std::int64_t stride) const {
    return {load_half(from, stride), load_half(from + pairs_ * stride, stride)};
  }

  template <class T>
  SAMEBITS_DEVICE void store(const Halves<T>& halves, T* to, std::int64_t stride) const {
    halves.x.store(to + first_ * stride, stride, valid_);
    halves.y.store(to + (first_ + pairs_) * stride, stride, valid_);
  }

 private:
  std::int64_t first_;
  std::int64_t pairs_;
  int valid_;
};

// A head's threads are an aligned run of a power of two of lanes, so each half is a subtree. The
// whole warp calls this.
template <class T>
SAMEBITS_DEVICE float tree_of_squares(const Pack<T, kPairs>& half, int lanes) {
  float squares[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) squares[i] = arith::widen(half[i]) * arith::widen(half[i]);
  float sum = arith::tree(squares, kPairs, arith::Plus{});
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) sum += __shfl_xor_sync(~0U, sum, distance);
  }
  return sum;
}

template <class T>
SAMEBITS_DEVICE Pack<T, kPairs> scaled(Pack<T, kPairs> half, float inverse) {
#pragma unroll
  for (arith::Pair<T>& pair : half.pairs) {
    const auto wide = arith::widen_pair(pair);
    pair = arith::narrow_pair<T>(wide.low() * inverse, wide.high() * inverse);
  }
  return half;
}

template <class T>
SAMEBITS_DEVICE void normalize(Halves<T> (&heads)[kHeads], const RopeProblem& p,
                               const RopeProblem::Operand& of, const Share& share) {
  const int lanes = static_cast<int>(threads_per_head(p));
  Halves<T> weight{};
  if (of.weight != nullptr) weight = share.load(static_cast<const T*>(of.weight), of.weight_stride);
  // Neighbouring lanes each work out one head's inverse, and then trade them.
  static_assert(2 * kPairs * kHeads <= RopeProblem::kNarrowestNorm);
  float own_squares = 0.0F;
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const float squares = tree_of_squares(heads[i].x, lanes) + tree_of_squares(heads[i].y, lanes);
    if (threadIdx.x % kHeads == i) own_squares = squares;
  }
  const float own_inverse = arith::inverse_rms(own_squares, 2 * p.pairs, p.eps);
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const float inverse = __shfl_sync(~0U, own_inverse, i, kHeads);
    if (of.weight == nullptr) continue;
    heads[i] = {scaled(heads[i].x, inverse) * weight.x, scaled(heads[i].y, inverse) * weight.y};
  }
}

template <class T>
SAMEBITS_DEVICE void turn(Halves<T> (&heads)[kHeads], std::int64_t position,
                          const Pack<float, kPairs>& frequencies, float factor) {
#pragma unroll
  for (int i = 0; i < kPairs; i += 2) {
    const arith::Rotation low(position, frequencies[i], factor);
    const arith::Rotation high(position, frequencies[i + 1], factor);
#pragma unroll
    for (Halves<T>& head : heads) {
      const auto x = arith::widen_pair(head.x.pairs[i / 2]);
      const auto y = arith::widen_pair(head.y.pairs[i / 2]);
      head.x.pairs[i / 2] =
          arith::narrow_pair<T>(low.first(x.low(), y.low()), high.first(x.high(), y.high()));
      head.y.pairs[i / 2] =
          arith::narrow_pair<T>(low.second(x.low(), y.low()), high.second(x.high(), y.high()));
    }
  }
}

template <class T, bool kNormalizes>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ RopeProblem p) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = thread / threads_per_token(p) / p.tokens;
  const std::int64_t token = thread / threads_per_token(p) % p.tokens;
  const std::int64_t part = thread % threads_per_token(p);
  const Share share(p, part % threads_per_head(p) * kPairs);
  std::int64_t first_head = part / threads_per_head(p) * kHeads;
  const bool is_past_q = first_head >= p.q.heads;
  if (is_past_q) first_head -= round_up(p.q.heads, kHeads);
  const bool is_past_k = is_past_q && first_head >= p.k.heads;
  if (is_past_k) first_head -= round_up(p.k.heads, kHeads);
  const RopeProblem::Operand& of = is_past_k ? p.v : is_past_q ? p.k : p.q;
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  if (row >= p.batch) return;

  const std::int64_t position = p.positions.at(row, token);
  Pack<float, kPairs> frequencies{};
  if (of.turns) frequencies = share.load_half(p.frequencies, p.frequency_stride);
  Halves<T> heads[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const T* from = of.x.at<const T>(row, token, lesser(first_head + i, of.heads - 1));
    heads[i] = share.load(from, of.x.stride);
  }
  T* to = p.destination<T>(of, row, token);
  if constexpr (kNormalizes) normalize(heads, p, of, share);
  if (of.turns) turn(heads, position, frequencies, p.factor);
  if (to == nullptr) return;
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (first_head + i >= of.heads) continue;
    share.store(heads[i], to + (first_head + i) * of.out.head_stride, of.out.stride);
  }
}

}  // namespace

void rope(const Gpu& gpu, const RopeProblem& problem, Stream stream) {
  const std::int64_t threads = problem.batch * problem.tokens * threads_per_token(problem);
  with_float(problem.dtype, [&]<class T>(T) {
    const auto kernel = problem.q.weight != nullptr ? rotate<T, true> : rotate<T, false>;
    launch_kernel(gpu, "rope",
                  {.kernel = reinterpret_cast<const void*>(kernel),
                   .blocks = ceil_div(threads, kThreads),
                   .threads = kThreads,
                   .overlaps_previous = gpu.is_hopper()},
                  stream, problem);
  });
}

}  // namespace samebits::gpu
