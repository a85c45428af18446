// Gumbel noise that is a function of a seed, a position and a token, and has no state.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/elementary.h"

namespace samebits::arith {

// The tokens from 4 * i on are quad i, and get their random bits together.
inline constexpr int kQuadTokens = 4;

template <class T>
struct Quad {
  T of[kQuadTokens];
};

// Philox4x32-10 (Salmon et al., 2011), with the seed as its key and (quad, 0, position) as its
// counter.
SAMEBITS_HD Quad<std::uint32_t> random_words(std::uint64_t seed, std::uint64_t position,
                                             std::uint32_t quad) {
  const auto low = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits); };
  const auto high = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits >> 32); };
  Quad<std::uint32_t> words{quad, 0, low(position), high(position)};
  SAMEBITS_UNROLL
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{words.of[0]} * 0xD2511F53U;
    const std::uint64_t second = std::uint64_t{words.of[2]} * 0xCD9E8D57U;
    words = {high(second) ^ words.of[1] ^ (low(seed) + round * 0x9E3779B9U), low(second),
             high(first) ^ words.of[3] ^ (high(seed) + round * 0xBB67AE85U), low(first)};
  }
  return words;
}

// -log(-log(1 - u)), for a uniform u that is neither 0 nor 1. An unlikely token wins only by a tiny
// u, whose digits 1 - u would lose, so there the inner logarithm is its series.
SAMEBITS_HD float gumbel(std::uint32_t word) {
  constexpr float kBelowOne = 0x1.fffffep-1F;
  const float scaled = fmaf(static_cast<float>(word), 0x1p-32F, 0x1p-33F);
  const float u = scaled < kBelowOne ? scaled : kBelowOne;
  const float by_series = fmaf(0.5F * u, u, u);
  const float by_logarithm = -log_of_normal(1.0F - u);
  return -log_of_normal(u < 0x1p-10F ? by_series : by_logarithm);
}

}  // namespace samebits::arith
