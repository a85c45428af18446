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

// A thread walks down one column of this many rows, and so has one atomic for each target.
constexpr int kThreadRows = 128;
constexpr int kInFlight = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) add_row_terms(const __grid_constant__ RowTerms p) {
  const std::int64_t item = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t column = item % p.width;
  const std::int64_t first = item / p.width * kThreadRows;
  const std::int64_t end = lesser(first + kThreadRows, p.rows);
  auto rounded = p.sums.rounder();
  std::int64_t target = -1;
  arith::Fixed total = 0;
  const auto flush = [&] {
    if (target >= 0) add_atomically(p.sums.data + target * p.width + column, total);
    total = 0;
  };
#pragma unroll 1
  for (std::int64_t row = first; row < end; row += kInFlight) {
    float terms[kInFlight];
    std::int64_t targets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i] = p.term<T>(lesser(row + i, end - 1), column);
      targets[i] = row + i < end ? p.target(row + i) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (targets[i] < 0) continue;
      if (targets[i] != target) flush();
      target = targets[i];
      total += rounded(terms[i]);
    }
  }
  flush();
  p.sums.report(rounded);
}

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
  launch(gpu, "add_rows", kernel, ceil_div(ceil_div(p.rows, kThreadRows) * p.width, kThreads), p,
         stream);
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

}  // namespace samebits::gpu::training
