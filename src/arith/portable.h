// What lets one definition of the arithmetic serve the host and the device.
//
// Every + - * / in src/arith is one IEEE operation, rounded to nearest: the build turns contraction
// off in both compilers, and on the CPU a FloatEnvironment is in force wherever they run.
#pragma once

#include <cstdint>

#ifdef __FAST_MATH__
#error "samebits defines its results bit for bit, and cannot be built with -ffast-math"
#endif

#ifdef __CUDACC__
#define SAMEBITS_HD __host__ __device__ __forceinline__
#else
#define SAMEBITS_HD inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define SAMEBITS_UNROLL _Pragma("unroll")
#define SAMEBITS_NO_UNROLL _Pragma("unroll 1")
#else
#define SAMEBITS_UNROLL
#define SAMEBITS_NO_UNROLL
#endif

namespace samebits::arith {

SAMEBITS_HD std::uint32_t to_bits(float value) { return __builtin_bit_cast(std::uint32_t, value); }
SAMEBITS_HD float from_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

}  // namespace samebits::arith
