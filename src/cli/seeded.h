#pragma once

#include <cstdint>

#include "samebits/tensor.h"

namespace samebits::cli {

// SplitMix64's output number `index`, counted from 0, for a state that starts as `seed`.
std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index);

// offset + 2^exponent * b, where b is bell-shaped on (-4, 4). All of it is exact in fp32, so it is
// the same on every machine, as the standard library's distributions are not.
Tensor seeded(const Dims& shape, DType dtype, std::uint64_t seed, int exponent, float offset = 0);

}  // namespace samebits::cli
