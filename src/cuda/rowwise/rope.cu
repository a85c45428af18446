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

static_assert(kPairs == RopeProblem::kNormPairs);

// With norms, that is a power of two of at least kHeads.
SAMEBITS_HD std::int64_t threads_per_head(const RopeProblem& p) {
  if (p.q.weight == nullptr)
    return ceil_div(p.pairs, kPairs) + ceil_div(p.dim / 2 - p.pairs, kPairs);
  return p.dim <= 32 ? 4 : p.dim <= 64 ? 8 : p.dim <= 128 ? 16 : 32;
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

// Which values of a head a thread has: a few from `first` on, and as many a `distance` further.
struct Share {
  std::int64_t first;
  std::int64_t distance;
  int valid_x;
  int valid_y;
  bool turns;

  // The pairs that turn come first. The values that are only copied are dealt out in pairs too.
  SAMEBITS_DEVICE static Share of_pairs(const RopeProblem& p, std::int64_t lane) {
    const std::int64_t past = lane * kPairs - round_up(p.pairs, kPairs);
    const bool turns = past < 0;
    const std::int64_t pair = turns ? lane * kPairs : past;
    const std::int64_t pairs = turns ? p.pairs : p.dim / 2 - p.pairs;
    const int valid = static_cast<int>(lesser(pairs - pair, kPairs));
    return {turns ? pair : 2 * p.pairs + pair, pairs, valid, valid, turns};
  }

  // Of the head with zeros behind it, up to a power of two, so that each half is a subtree.
  SAMEBITS_DEVICE static Share of_subtrees(const RopeProblem& p, int lane, int lanes) {
    const int left = static_cast<int>(p.dim) - lane * kPairs;
    return {lane * kPairs, lanes * kPairs, left, left - lanes * kPairs, false};
  }

  template <class T>
  SAMEBITS_DEVICE Pack<T, kPairs> load_half(const T* from, std::int64_t stride) const {
    return Pack<T, kPairs>::load(from + first * stride, stride, valid_x);
  }

  template <class T>
  SAMEBITS_DEVICE Halves<T> load(const T* from, std::int64_t stride) const {
    return {load_half(from, stride),
            Pack<T, kPairs>::load(from + (first + distance) * stride, stride, valid_y)};
  }

  template <class T>
  SAMEBITS_DEVICE void store(const Halves<T>& halves, T* to, std::int64_t stride) const {
    halves.x.store(to + first * stride, stride, valid_x);
    halves.y.store(to + (first + distance) * stride, stride, valid_y);
  }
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
SAMEBITS_DEVICE Pack<T, kPairs> normalized(Pack<T, kPairs> half, float inverse,
                                           const Pack<T, kPairs>& weight, bool zero_centered) {
#pragma unroll
  for (int i = 0; i < kPairs / 2; ++i) {
    const auto x = arith::widen_pair(half.pairs[i]);
    const auto w = arith::widen_pair(weight.pairs[i]);
    const auto affine = [&](float value, float factor) {
      return arith::normalize_affine(value, {0.0F, inverse}, factor + 1.0F, 0.0F);
    };
    half.pairs[i] =
        zero_centered
            ? arith::narrow_pair<T>(affine(x.low(), w.low()), affine(x.high(), w.high()))
            : arith::multiply_pairs(arith::narrow_pair<T>(x.low() * inverse, x.high() * inverse),
                                    weight.pairs[i]);
  }
  return half;
}

// A plain norm is of heads that turn whole and are a power of two long, and is not zero-centered.
// The code for the others would cost it a tenth of a decode step's call.
enum class HeadNorm : std::uint8_t { kNone, kPlain, kAny };

// load(i, share) reads a share of the thread's head i.
template <HeadNorm kNorm, class T, class Load>
SAMEBITS_DEVICE void normalize(Halves<T> (&heads)[kHeads], const RopeProblem& p,
                               const RopeProblem::Operand& of, const Share& share, Load load) {
  const int lanes = static_cast<int>(threads_per_head(p));
  Halves<T> weight{};
  if (of.weight != nullptr) weight = share.load(static_cast<const T*>(of.weight), of.weight_stride);
  const bool holds_subtrees = kNorm == HeadNorm::kPlain || p.pairs == lanes * kPairs;
  const bool zero_centered = kNorm == HeadNorm::kAny && p.zero_centered;
  const Share subtrees = Share::of_subtrees(p, threadIdx.x & (lanes - 1), lanes);
  // Neighbouring lanes each work out one head's inverse, and then trade them.
  float own_squares = 0.0F;
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const Halves<T> head = holds_subtrees ? heads[i] : load(i, subtrees);
    const float squares = tree_of_squares(head.x, lanes) + tree_of_squares(head.y, lanes);
    if (threadIdx.x % kHeads == i) own_squares = squares;
  }
  const float own_inverse = arith::inverse_rms(own_squares, p.dim, p.eps);
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const float inverse = __shfl_sync(~0U, own_inverse, i, kHeads);
    if (of.weight == nullptr) continue;
    heads[i] = {normalized(heads[i].x, inverse, weight.x, zero_centered),
                normalized(heads[i].y, inverse, weight.y, zero_centered)};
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

template <class T, HeadNorm kNorm>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ RopeProblem p) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = thread / threads_per_token(p) / p.tokens;
  const std::int64_t token = thread / threads_per_token(p) % p.tokens;
  const std::int64_t part = thread % threads_per_token(p);
  const Share share = Share::of_pairs(p, part % threads_per_head(p));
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
  const bool turns = of.turns && share.turns;
  if (turns) frequencies = share.load_half(p.frequencies, p.frequency_stride);
  const auto load = [&](int i, const Share& which) {
    const T* from = of.x.at<const T>(row, token, lesser(first_head + i, of.heads - 1));
    return which.load(from, of.x.stride);
  };
  Halves<T> heads[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) heads[i] = load(i, share);
  T* to = p.destination<T>(of, row, token);
  if constexpr (kNorm != HeadNorm::kNone) normalize<kNorm>(heads, p, of, share, load);
  if (turns) turn(heads, position, frequencies, p.factor);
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
    const bool is_plain =
        !problem.zero_centered && problem.pairs == threads_per_head(problem) * kPairs;
    const auto kernel = problem.q.weight == nullptr ? rotate<T, HeadNorm::kNone>
                        : is_plain                  ? rotate<T, HeadNorm::kPlain>
                                                    : rotate<T, HeadNorm::kAny>;
    launch_kernel(gpu, "rope",
                  {.kernel = reinterpret_cast<const void*>(kernel),
                   .blocks = ceil_div(threads, kThreads),
                   .threads = kThreads,
                   .overlaps_previous = gpu.is_hopper()},
                  stream, problem);
  });
}

}  // namespace samebits::gpu
