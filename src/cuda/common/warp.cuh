// Small things that a warp does.
#pragma once

#include <cstdint>

#include "arith/pairs.cuh"

namespace samebits::gpu {

SAMEBITS_DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that the whole warp has this value, so that it takes no thread's register.
template <class Word>
SAMEBITS_DEVICE Word uniform(Word value) {
  return __shfl_sync(~0U, value, 0);
}

// Another thread's pointer, or anything else of that size.
template <class Value>
SAMEBITS_DEVICE Value of_lane(Value value, int other) {
  const auto bits = __shfl_sync(~0U, arith::reinterpret<std::uint64_t>(value), other);
  return arith::reinterpret<Value>(bits);
}

// In the tensor cores' results, pair p of a thread lies at row pair_row(p) and column
// pair_column(p) of its warp's 16 rows.
SAMEBITS_DEVICE int pair_row(int pair) { return threadIdx.x % 32 / 4 + pair % 2 * 8; }
SAMEBITS_DEVICE int pair_column(int pair) { return threadIdx.x % 4 * 2 + pair / 2 * 8; }

// Which of a thread's two rows its accumulator `index` belongs to, and to which column.
SAMEBITS_DEVICE constexpr int row_of(int index) { return index / 2 % 2; }
SAMEBITS_DEVICE int column_of(int index) { return pair_column(index / 2) + index % 2; }

// Joins the values of the four threads that share a row of the tensor cores' results.
template <class Join>
SAMEBITS_DEVICE float over_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0U, value, 1));
  return join(value, __shfl_xor_sync(~0U, value, 2));
}

// The tree of the lanes' values, in every lane.
template <class Join>
SAMEBITS_DEVICE float over_warp(float value, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    value = join(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// The sum of this lane's value and those of the lanes before it.
template <class Integer>
SAMEBITS_DEVICE Integer sum_through_lane(Integer value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Integer earlier = __shfl_up_sync(~0U, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// __syncthreads, for warps that reach it in different code.
SAMEBITS_DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Lets the next kernel on the stream start, and waits for the one before; see Launch.
SAMEBITS_DEVICE void overlap_with_neighbours() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

// For the branches that the compiler should move out of a loop's way.
SAMEBITS_DEVICE bool unlikely(bool condition) { return __builtin_expect(condition, 0); }

}  // namespace samebits::gpu
