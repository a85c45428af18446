// The one row kernel, made from a producer and a sink, and the choice of its team.
#include <bit>

#include "cuda/kernels.h"
#include "cuda/rowwise/sinks.cuh"

namespace samebits::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMinThreads = 128;
constexpr int kPacks = 4;

template <class Producer, class Sink>
__global__ void __launch_bounds__(kMaxThreads)
    row_kernel(const __grid_constant__ RowProblem problem, const TeamShape shape) {
  typename Producer::Team team(problem.rows.count, problem.width, shape);
  const RowOffsets offsets = problem.rows.offsets(team.row());
  Producer producer(team, problem, offsets);
  Sink::drain(team, producer, problem, offsets);
}

template <class T>
const void* kernel_for(const RowProblem& problem) {
  using X = Identity<T, Team<kPacks>>;
  if (problem.producer == RowProblem::Producer::kRmsNorm) {
    return reinterpret_cast<const void*>(row_kernel<RmsNorm<X>, Store>);
  }
  return reinterpret_cast<const void*>(row_kernel<X, QuantizeToken>);
}

}  // namespace

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream) {
  const std::int64_t wanted = greater(ceil_div(problem.width, kPacks * kPackColumns), 1);
  TeamShape shape;
  dim3 threads;
  if (wanted <= kWarpSize) {
    threads.x = std::bit_ceil(static_cast<unsigned>(wanted));
    threads.y = kMinThreads / threads.x;
  } else {
    if (wanted > kMaxThreads && gpu.is_hopper()) shape.blocks = Gpu::kLargestCluster;
    const std::int64_t each = round_up(ceil_div(wanted, shape.blocks), kWarpSize);
    threads.x = lesser(each, kMaxThreads);
    shape.spans = static_cast<int>(ceil_div(each, kMaxThreads));
  }
  launch_kernel(
      gpu, "rows",
      {.kernel = with_float(problem.x.dtype,
                            [&](auto type) { return kernel_for<decltype(type)>(problem); }),
       .blocks = ceil_div(problem.rows.count, threads.y) * shape.blocks,
       .threads = threads,
       .cluster = shape.blocks},
      stream, problem, shape);
}

}  // namespace samebits::gpu
