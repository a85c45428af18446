// Rows that are copied from a token's, or cleared. A warp takes a row.
#include "cuda/common/pack.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {
namespace {

// With zeros if `from` is null.
template <class T>
SAMEBITS_DEVICE void write_row(const Matrix<void>& out, std::int64_t row, std::int64_t width,
                               const T* from = nullptr, std::int64_t stride = 0) {
  constexpr int kSize = Pack<T>::kSize;
  T* to = static_cast<T*>(out.data) + out.at(row, 0);
  for (std::int64_t column = lane() * kSize; column < width; column += 32 * kSize) {
    const int valid = static_cast<int>(lesser(width - column, kSize));
    const auto pack =
        from == nullptr ? Pack<T>{} : Pack<T>::load(from + column * stride, stride, valid);
    pack.store(to + column * out.column_stride, out.column_stride, valid);
  }
}

SAMEBITS_DEVICE std::int64_t warp_of_grid() {
  return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_rows(const __grid_constant__ GatherProblem p) {
  overlap_with_neighbours();
  const std::int64_t row = warp_of_grid();
  if (row >= p.rows) return;
  const std::int64_t token = p.tokens.at(row);
  const bool exists = token >= 0 && token < p.token_count;
  const T* from = exists ? static_cast<const T*>(p.x.data) + p.x.at(token, 0) : nullptr;
  write_row(p.out, row, p.width, from, p.x.column_stride);
}

template <class T>
__global__ void __launch_bounds__(kThreads) clear_rows(const __grid_constant__ ClearProblem p) {
  overlap_with_neighbours();
  const int first = p.groups.start(0);
  const int skipped = greater(p.groups.start(p.groups.count) - first, 0);
  for (std::int64_t i = warp_of_grid(); i < p.groups.rows - skipped; i += gridDim.x * kWarps) {
    write_row<T>(p.out, i < first ? i : i + skipped, p.width);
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
  launch(gpu, "gather_rows", kernel, ceil_div(p.rows, kWarps), p, stream);
}

void run(const Gpu& gpu, const ClearProblem& p, Stream stream) {
  const auto kernel = with_size(p.out.dtype, []<class T>(T) { return &clear_rows<T>; });
  const int blocks = lesser(ceil_div(p.groups.rows, kWarps), 2 * gpu.multiprocessors);
  launch(gpu, "grouped_linear", kernel, blocks, p, stream);
}

}  // namespace samebits::gpu::experts
