// The choice of a row kernel and of its team.
#include <bit>
#include <cstdlib>

#include "core/integer.h"
#include "cuda/kernels.h"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream) {
  using Producer = RowProblem::Producer;
  constexpr int kMinThreads = 128;
  constexpr int kWidestInOneBlock = kMaxRowThreads * kUsualPacks * kPackColumns;
  const bool is_softmax =
      problem.producer == Producer::kSoftmax || problem.producer == Producer::kLogSoftmax;
  const bool fills_gpu = problem.rows.count * Gpu::kLargestCluster > gpu.multiprocessors;
  int packs =
      is_softmax && size_of(problem.x.dtype) == 2 && fills_gpu && problem.width > kWidestInOneBlock
          ? kManyPacks
          : kUsualPacks;
  if (const char* e = getenv("X_PACKS"); e && is_softmax && size_of(problem.x.dtype) == 2)
    packs = atoi(e);

  const std::int64_t wanted = greater(ceil_div(problem.width, packs * kPackColumns), 1);
  TeamShape shape;
  dim3 threads;
  if (wanted <= kWarpSize) {
    threads.x = std::bit_ceil(static_cast<unsigned>(wanted));
    threads.y = kMinThreads / threads.x;
  } else {
    if (wanted > kMaxRowThreads && gpu.is_hopper()) shape.blocks = Gpu::kLargestCluster;
    int most = kMaxRowThreads;
    if (const char* e = getenv("X_BLOCKS")) shape.blocks = atoi(e);
    if (const char* e = getenv("X_THREADS")) most = atoi(e);
    const std::int64_t each = round_up(ceil_div(wanted, shape.blocks), kWarpSize);
    threads.x = lesser(each, most);
    shape.spans = static_cast<int>(ceil_div(each, most));
  }
  const void* kernel = is_softmax                                ? softmax_kernel(problem, packs)
                       : problem.producer == Producer::kIdentity ? reduction_kernel(problem)
                                                                 : norm_kernel(problem);
  launch_kernel(gpu, "rows",
                {.kernel = kernel,
                 .blocks = ceil_div(problem.rows.count, threads.y) * shape.blocks,
                 .threads = threads,
                 .cluster = shape.blocks},
                stream, problem, shape);
}

}  // namespace samebits::gpu
