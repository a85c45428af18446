// Rows that are copied from a token's, or cleared.
#include "cuda/common/warp.cuh"
#include "cuda/experts/columns.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {
namespace {

constexpr int kGatheredPacks = 2;  // by a thread

// A warp takes a slab of a row. All rows of a slab come before the next, so that a token's is still
// in L2 for its other experts.
template <class T>
__global__ void __launch_bounds__(kThreads) gather_rows(const __grid_constant__ GatherProblem p) {
  overlap_with_neighbours();
  const auto blocks = static_cast<unsigned>(ceil_div(p.rows, kWarps));
  const std::int64_t slab = blockIdx.x / blocks;
  const std::int64_t row = std::int64_t{blockIdx.x % blocks} * kWarps + threadIdx.x / 32;
  if (row >= p.rows) return;
  const std::int64_t token = p.tokens.at(row);
  const bool exists = token >= 0 && token < p.token_count;
  const auto own = [&](int i) {
    return Columns<T>((slab * kGatheredPacks + i) * 32 + lane(), p.width);
  };
  Pack<T> packs[kGatheredPacks];
#pragma unroll
  for (int i = 0; i < kGatheredPacks; ++i) packs[i] = exists ? own(i).load(p.x, token) : Pack<T>{};
#pragma unroll
  for (int i = 0; i < kGatheredPacks; ++i) own(i).store(p.out, row, packs[i]);
}

// A warp takes a row at a time.
template <class T>
__global__ void __launch_bounds__(kThreads) clear_rows(const __grid_constant__ ClearProblem p) {
  overlap_with_neighbours();
  const int first = p.groups.start(0);
  const int skipped = greater(p.groups.start(p.groups.count) - first, 0);
  for (std::int64_t i = blockIdx.x * kWarps + threadIdx.x / 32; i < p.groups.rows - skipped;
       i += gridDim.x * kWarps) {
    for (std::int64_t pack = lane(); pack * Pack<T>::kSize < p.width; pack += 32) {
      Columns<T>(pack, p.width).store(p.out, i < first ? i : i + skipped, {});
    }
  }
}

// Copies care only for the size of a type.
template <class Body>
auto with_size(DType dtype, Body body) {
  if (size_of(dtype) == 1) return body(arith::E4M3{});
  return size_of(dtype) == 2 ? body(arith::BFloat16{}) : body(float{});
}

}  // namespace

void run(const Gpu& gpu, const GatherProblem& p, Stream stream) {
  const auto kernel = with_size(p.out.dtype, []<class T>(T) { return &gather_rows<T>; });
  const std::int64_t slabs = ceil_div(p.width * size_of(p.out.dtype), kGatheredPacks * 32 * 16);
  launch(gpu, "gather_rows", kernel, ceil_div(p.rows, kWarps) * greater(slabs, 1), p, stream);
}

void run(const Gpu& gpu, const ClearProblem& p, Stream stream) {
  const auto kernel = with_size(p.out.dtype, []<class T>(T) { return &clear_rows<T>; });
  const int blocks = lesser(ceil_div(p.groups.rows, kWarps), 2 * gpu.multiprocessors);
  launch(gpu, "grouped_linear", kernel, blocks, p, stream);
}

}  // namespace samebits::gpu::experts
