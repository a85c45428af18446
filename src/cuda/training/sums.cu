// Into and out of exact sums. Integers add up the same in any order, so these may use atomics.
#include "cuda/common/warp.cuh"
#include "cuda/rowwise/row_pack.cuh"
#include "cuda/training/launch.h"

namespace samebits::gpu::training {
namespace {

constexpr int kThreads = 256;

SAMEBITS_DEVICE void add_atomically(arith::Fixed* sum, arith::Fixed term) {
  if (term != 0) atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
}

// The pack of a row that begins at `column`, with zeros past `width`.
template <class T>
SAMEBITS_DEVICE RowPack<T> pack_at(const Matrix<const void>& matrix, std::int64_t row,
                                   std::int64_t column, std::int64_t width) {
  return RowPack<T>::load(static_cast<const T*>(matrix.data) + matrix.at(row, column),
                          matrix.column_stride,
                          static_cast<int>(lesser(width - column, kPackColumns)));
}

// A thread walks down one pack of this many rows, and so has one atomic for each sum that it meets.
constexpr int kThreadRows = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) add_row_terms(const __grid_constant__ RowTerms p) {
  constexpr int kRowsInFlight = 4;
  const std::int64_t item = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t packs = ceil_div(p.width, kPackColumns);
  const std::int64_t column = item % packs * kPackColumns;
  const std::int64_t first = item / packs * kThreadRows;
  const std::int64_t end = lesser(first + kThreadRows, p.rows);
  auto rounded = p.sums.rounder();
  std::int64_t target = -1;
  arith::Fixed totals[kPackColumns] = {};  // which stay 0 past the row's end
  const auto flush = [&] {
#pragma unroll
    for (int j = 0; j < kPackColumns; ++j) {
      add_atomically(p.sums.data + (target * p.width + column + j), totals[j]);
      totals[j] = 0;
    }
  };
#pragma unroll 1
  for (std::int64_t start = first; start < end; start += kRowsInFlight) {
    RowPack<T> terms[kRowsInFlight];
    RowPack<T> factors[kRowsInFlight] = {};
    arith::Moments moments[kRowsInFlight];
    std::int64_t targets[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const std::int64_t row = lesser(start + i, end - 1);
      terms[i] = pack_at<T>(p.terms, row, column, p.width);
      if (p.factors.data != nullptr) factors[i] = pack_at<T>(p.factors, row, column, p.width);
      moments[i] = p.moments_of(row);
      targets[i] = start + i < end ? p.target(row) : -1;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (targets[i] < 0) continue;
      if (targets[i] != target) flush();
      target = targets[i];
      const Values<float> term = widen(terms[i]);
      const Values<float> factor = widen(factors[i]);
#pragma unroll
      for (int j = 0; j < kPackColumns; ++j) {
        if (column + j < p.width)
          totals[j] += rounded(p.term(term.of[j], factor.of[j], moments[i]));
      }
    }
  }
  flush();
  p.sums.report(rounded);
}

constexpr int kInFlight = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) read_sums(const __grid_constant__ SumReading p) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kThreads * kInFlight + threadIdx.x;
  const bool has_overflowed = *p.sums.overflow != 0;
  float values[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    values[i] = p.value(lesser(first + i * kThreads, p.count - 1), has_overflowed);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const std::int64_t index = first + i * kThreads;
    if (index < p.count) static_cast<T*>(p.out)[index] = arith::narrow<T>(values[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_squares(const __grid_constant__ SquareTerms p) {
  arith::SquareSum sum(*p.largest);
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads * kPackColumns;
#pragma unroll 2
  for (std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPackColumns;
       first < p.count; first += stride) {
    const int valid = static_cast<int>(lesser(p.count - first, kPackColumns));
    const Values<float> values =
        widen(RowPack<T>::load(static_cast<const T*>(p.x) + first, 1, valid));
#pragma unroll
    for (const float value : values.of) sum.add(value);
  }
#pragma unroll
  for (int i = 0; i < kSquareLimbs; ++i) {
    const arith::Fixed total = sum_through_lane(sum.limbs[i]);
    if (lane() == 31) add_atomically(p.limbs + i, total);
  }
}

// A block takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads) checksum_rows(const __grid_constant__ RowChecksums p) {
  __shared__ arith::Fixed of_warps[kThreads / 32];
  arith::Fixed sum = 0;
#pragma unroll 2
  for (std::int64_t first = threadIdx.x * kPackColumns; first < p.width;
       first += kThreads * kPackColumns) {
    const Values<float> values = widen(pack_at<T>(p.x, blockIdx.x, first, p.width));
#pragma unroll
    for (int i = 0; i < kPackColumns; i += 2) {
      if (first + i < p.width) sum += p.term<T>((first + i) / 2, values.of[i], values.of[i + 1]);
    }
  }
  sum = sum_through_lane(sum);
  if (lane() == 31) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = sum_through_lane(lane() < kThreads / 32 ? of_warps[lane()] : 0);
  if (lane() == 31) p.out[blockIdx.x] = sum;
}

template <class Problem>
void launch(const Gpu& gpu, std::string_view op, void (*kernel)(Problem), std::int64_t blocks,
            const Problem& problem, Stream stream) {
  launch_kernel(
      gpu, op,
      {.kernel = reinterpret_cast<const void*>(kernel), .blocks = blocks, .threads = kThreads},
      stream, problem);
}

}  // namespace

void run(const Gpu& gpu, const RowTerms& p, Stream stream) {
  const auto kernel = with_float(p.terms.dtype, []<class T>(T) { return &add_row_terms<T>; });
  const std::int64_t threads = ceil_div(p.rows, kThreadRows) * ceil_div(p.width, kPackColumns);
  launch(gpu, "add_rows", kernel, ceil_div(threads, kThreads), p, stream);
}

void run(const Gpu& gpu, const SumReading& p, Stream stream) {
  const auto kernel = with_float(p.dtype, []<class T>(T) { return &read_sums<T>; });
  launch(gpu, "read_sums", kernel, ceil_div(p.count, kThreads * kInFlight), p, stream);
}

void run(const Gpu& gpu, const SquareTerms& p, Stream stream) {
  constexpr int kResidentBlocks = 6;
  const auto kernel = with_float(p.dtype, []<class T>(T) { return &add_squares<T>; });
  const std::int64_t blocks = ceil_div(p.count, kThreads * kPackColumns);
  launch(gpu, "add_squares", kernel, lesser(blocks, kResidentBlocks * gpu.multiprocessors), p,
         stream);
}

void run(const Gpu& gpu, const RowChecksums& p, Stream stream) {
  const auto kernel = with_float(p.x.dtype, []<class T>(T) { return &checksum_rows<T>; });
  launch(gpu, "row_checksums", kernel, p.rows, p, stream);
}

}  // namespace samebits::gpu::training
