// The gradients that are sums over rows: of a norm's weight, and of an embedding table.
#include "core/dispatch.h"
#include "cuda/rowwise/launch.h"
#include "cuda/rowwise/row_pack.cuh"

namespace samebits::gpu {
namespace {

using At = Place<Access::kStrided>;

SAMEBITS_DEVICE At pack_at(std::int64_t pack, std::int64_t width) {
  const std::int64_t column = pack * kPackColumns;
  return {0, column, static_cast<int>(greater(lesser(width - column, kPackColumns), 0))};
}

// A block has one part's rows of this many packs. A thread has one pack of a few rows.
constexpr int kPartPacks = 8;
constexpr int kThreadRows = 8;
constexpr int kRowGroups = RowGradientProblem::kPartRows / kThreadRows;
constexpr int kPartColumns = kPartPacks * kPackColumns;

template <class T>
__global__ void __launch_bounds__(kPartPacks* kRowGroups)
    weight_terms(const __grid_constant__ RowGradientProblem problem) {
  const RowProblem& p = problem.row;
  const std::int64_t across = ceil_div(p.width, kPartColumns);
  const std::int64_t part = blockIdx.x / across;
  const std::int64_t first_pack = blockIdx.x % across * kPartPacks;
  const At at = pack_at(first_pack + threadIdx.x, p.width);
  const std::int64_t first_row = part * RowGradientProblem::kPartRows + threadIdx.y * kThreadRows;

  float terms[kPackColumns][kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const std::int64_t row = lesser(first_row + i, p.rows.count - 1);
    const RowOffsets offsets = p.rows.offsets(row);
    const Values<float> x = widen(load<T>(p.x, offsets.of[RowProblem::kX], at));
    const Values<float> gradient = widen(load<T>(p.second, offsets.of[RowProblem::kSecond], at));
#pragma unroll
    for (int j = 0; j < kPackColumns; ++j) {
      const float term = arith::norm_weight_term(gradient.of[j], x.of[j], problem.moments[row]);
      terms[j][i] = row == first_row + i ? term : 0.0F;
    }
  }
  __shared__ float sums[kRowGroups][kPartColumns + 1];
#pragma unroll
  for (int j = 0; j < kPackColumns; ++j) {
    sums[threadIdx.y][threadIdx.x * kPackColumns + j] =
        arith::tree(terms[j], kThreadRows, arith::Plus{});
  }
  __syncthreads();

  const int own = threadIdx.y * kPartPacks + threadIdx.x;
  const std::int64_t column = first_pack * kPackColumns + own;
  if (own >= kPartColumns || column >= p.width) return;
  float groups[kRowGroups];
#pragma unroll
  for (int i = 0; i < kRowGroups; ++i) groups[i] = sums[i][own];
  problem.weight_parts[part * p.width + column] = arith::tree(groups, kRowGroups, arith::Plus{});
}

constexpr int kRunThreads = 128;

// Each place of the order has blocks, and only those at the start of a token's run do anything.
template <class T>
__global__ void __launch_bounds__(kRunThreads)
    sum_runs(const __grid_constant__ EmbeddingGradientProblem p) {
  const std::int64_t across = ceil_div(p.width, kRunThreads * kPackColumns);
  const std::int64_t start = blockIdx.x / across;
  const At at = pack_at(blockIdx.x % across * kRunThreads + threadIdx.x, p.width);
  if (at.valid == 0 || !p.starts_run(start)) return;
  const std::int64_t end = p.end_of_run(start);
  Values<float> total{};
#pragma unroll 4
  for (std::int64_t place = start; place < end; ++place) {
    const Values<float> row = widen(load<T>(p.gradient, p.offset(place), at));
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) total.of[i] += row.of[i];
  }
  with_float(p.of_weight.dtype, [&](auto type) {
    store(p.of_weight, p.sorted_tokens.at(start) * p.width, at, narrow<decltype(type)>(total));
  });
}

}  // namespace

void sum_weight_terms(const Gpu& gpu, const RowGradientProblem& problem, Stream stream) {
  const void* kernel = with_float(problem.row.x.dtype, [](auto type) {
    return reinterpret_cast<const void*>(weight_terms<decltype(type)>);
  });
  launch_kernel(gpu, "rms_norm_backward",
                {.kernel = kernel,
                 .blocks = problem.parts() * ceil_div(problem.row.width, kPartColumns),
                 .threads = {kPartPacks, kRowGroups}},
                stream, problem);
}

void embedding_gradient(const Gpu& gpu, const EmbeddingGradientProblem& problem, Stream stream) {
  const void* kernel = with_float(problem.gradient.dtype, [](auto type) {
    return reinterpret_cast<const void*>(sum_runs<decltype(type)>);
  });
  launch_kernel(gpu, "embedding_backward",
                {.kernel = kernel,
                 .blocks = problem.rows * ceil_div(problem.width, kRunThreads * kPackColumns),
                 .threads = kRunThreads},
                stream, problem);
}

}  // namespace samebits::gpu
