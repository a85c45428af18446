// RoPE on the GPU. A thread takes a few pairs of a few heads of one token, which share rotations.
#include "arith/rotation.h"
#include "core/dispatch.h"
#include "cuda/common/pack.cuh"
#include "cuda/rowwise/launch.h"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPairs = 4;
constexpr int kHeads = 4;

__host__ __device__ std::int64_t threads_per_token(const RopeProblem& p) {
  return ceil_div(p.pairs, kPairs) * (ceil_div(p.q.heads, kHeads) + ceil_div(p.k.heads, kHeads));
}

template <class T>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ RopeProblem p) {
  using Values = Pack<T, kPairs>;
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = thread / threads_per_token(p) / p.tokens;
  const std::int64_t token = thread / threads_per_token(p) % p.tokens;
  const std::int64_t part = thread % threads_per_token(p);
  const std::int64_t first_pair = part % ceil_div(p.pairs, kPairs) * kPairs;
  std::int64_t first_head = part / ceil_div(p.pairs, kPairs) * kHeads;
  const bool is_k = first_head >= p.q.heads;
  if (is_k) first_head -= round_up(p.q.heads, kHeads);
  const RopeProblem::Operand& of = is_k ? p.k : p.q;
  const int valid = static_cast<int>(lesser(p.pairs - first_pair, kPairs));
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  if (row >= p.batch) return;

  const std::int64_t position = p.positions.at(row, token);
  const auto frequencies = Pack<float, kPairs>::load(
      p.frequencies + first_pair * p.frequency_stride, p.frequency_stride, valid);
  Values xs[kHeads];
  Values ys[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const T* from = of.x.at<const T>(row, token, lesser(first_head + head, of.heads - 1));
    xs[head] = Values::load(from + first_pair * of.x.stride, of.x.stride, valid);
    ys[head] = Values::load(from + (first_pair + p.pairs) * of.x.stride, of.x.stride, valid);
  }
#pragma unroll
  for (int i = 0; i < kPairs; i += 2) {
    const arith::Rotation low(position, frequencies[i], p.factor);
    const arith::Rotation high(position, frequencies[i + 1], p.factor);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const auto x = arith::widen_pair(xs[head].pairs[i / 2]);
      const auto y = arith::widen_pair(ys[head].pairs[i / 2]);
      xs[head].pairs[i / 2] =
          arith::narrow_pair<T>(low.first(x.low(), y.low()), high.first(x.high(), y.high()));
      ys[head].pairs[i / 2] =
          arith::narrow_pair<T>(low.second(x.low(), y.low()), high.second(x.high(), y.high()));
    }
  }
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (first_head + head >= of.heads) break;
    T* to = of.out.at<T>(row, token, first_head + head);
    xs[head].store(to + first_pair * of.out.stride, of.out.stride, valid);
    ys[head].store(to + (first_pair + p.pairs) * of.out.stride, of.out.stride, valid);
  }
}

}  // namespace

void rope(const Gpu& gpu, const RopeProblem& problem, Stream stream) {
  const std::int64_t threads = problem.batch * problem.tokens * threads_per_token(problem);
  with_float(problem.dtype, [&](auto type) {
    launch_kernel(gpu, "rope",
                  {.kernel = reinterpret_cast<const void*>(rotate<decltype(type)>),
                   .blocks = ceil_div(threads, kThreads),
                   .threads = kThreads,
                   .overlaps_previous = gpu.is_hopper()},
                  stream, problem);
  });
}

}  // namespace samebits::gpu
