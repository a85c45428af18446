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

// Joins the values of the four threads that share a row of the tensor cores' results.
template <class Join>
SAMEBITS_DEVICE float over_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0U, value, 1));
  return join(value, __shfl_xor_sync(~0U, value, 2));
}

// For the branches that the compiler should move out of a loop's way.
SAMEBITS_DEVICE bool unlikely(bool condition) { return __builtin_expect(condition, 0); }

}  // namespace samebits::gpu
