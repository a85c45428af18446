// The choice of a row kernel and of its team.
#include <bit>

#include "core/integer.h"
#include "cuda/kernels.h"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {
namespace {

bool is_dense(const RowProblem& p) {
  const auto fits = [](const auto& operand) {
    return operand.data == nullptr || (operand.stride == 1 && is_aligned(operand.data, 16));
  };
  for (int dim = 0; dim < p.rows.rank; ++dim) {
    for (int operand = 0; operand < RowProblem::kPerRow; ++operand) {
      if (p.rows.strides[dim].of[operand] % kPackColumns != 0) return false;
    }
  }
  return p.width % kPackColumns == 0 && fits(p.x) && fits(p.residual) && fits(p.weight) &&
         fits(p.out) && fits(p.total);
}

}  // namespace

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream) {
  using Producer = RowProblem::Producer;
  constexpr int kMinThreads = 128;
  constexpr int kWidestInOneBlock = kMaxRowThreads * kUsualPacks * kPackColumns;
  const bool is_softmax =
      problem.producer == Producer::kSoftmax || problem.producer == Producer::kLogSoftmax;
  const bool dense = is_dense(problem);
  const bool fills_gpu = problem.rows.count * Gpu::kLargestCluster > gpu.multiprocessors;
  const bool takes_many = is_softmax && dense && size_of(problem.x.dtype) == 2 && fills_gpu &&
                          problem.width > kWidestInOneBlock;
  const int packs = takes_many ? kManyPacks : kUsualPacks;

  const std::int64_t wanted = greater(ceil_div(problem.width, packs * kPackColumns), kUsualPacks);
  TeamShape shape;
  dim3 threads;
  if (wanted <= kWarpSize) {
    threads.x = std::bit_ceil(static_cast<unsigned>(wanted));
    threads.y = kMinThreads / threads.x;
  } else {
    // Blocks small enough that several share a multiprocessor hide one another's waiting.
    constexpr int kSmallBlock = kMaxRowThreads / 3;
    while (wanted > kMaxRowThreads && wanted > kSmallBlock * shape.blocks &&
           shape.blocks < Gpu::kLargestCluster && gpu.resident_clusters[2 * shape.blocks] > 0) {
      shape.blocks *= 2;
    }
    const int most = lesser(kMaxRowThreads, kMaxTeamWarps * kWarpSize / shape.blocks);
    const std::int64_t each = round_up(ceil_div(wanted, shape.blocks), kWarpSize);
    threads.x = lesser(each, most);
    shape.spans = static_cast<int>(ceil_div(each, most));
  }
  const void* kernel = is_softmax ? softmax_kernel(problem, dense, packs)
                       : problem.producer == Producer::kIdentity ? reduction_kernel(problem, dense)
                                                                 : norm_kernel(problem, dense);
  launch_kernel(gpu, "rows",
                {.kernel = kernel,
                 .blocks = ceil_div(problem.rows.count, threads.y) * shape.blocks,
                 .threads = threads,
                 .cluster = shape.blocks},
                stream, problem, shape);
}

}  // namespace samebits::gpu
