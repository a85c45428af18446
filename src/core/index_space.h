#pragma once

#include <cstdint>

#include "arith/portable.h"

namespace samebits {

// The outer dimensions that an operation's operands walk together: a product's batch, or the rows
// of a row operation. Each operand has its own strides, in elements; a stride of 0 broadcasts.
template <int kOperands>
struct IndexSpace {
  static constexpr int kMaxRank = 16;

  struct Offsets {
    std::int64_t of[kOperands];
  };

  int rank = 0;
  std::int64_t count = 1;
  std::int64_t sizes[kMaxRank];  // only the first `rank` are set, here and in `strides`
  Offsets strides[kMaxRank];

  // Adds an innermost dimension, merged with the one before it where every operand allows.
  void append(std::int64_t size, const Offsets& stride) {
    count *= size;
    if (size == 1) return;
    bool merges = rank > 0;
    for (int i = 0; merges && i < kOperands; ++i) {
      merges = strides[rank - 1].of[i] == size * stride.of[i];
    }
    if (!merges) sizes[rank++] = 1;
    sizes[rank - 1] *= size;
    strides[rank - 1] = stride;
  }

  SAMEBITS_HD Offsets offsets(std::int64_t index) const {
    Offsets result{};
    const auto step = [&](int dim, std::int64_t position) {
      SAMEBITS_UNROLL
      for (int i = 0; i < kOperands; ++i) result.of[i] += position * strides[dim].of[i];
    };
    SAMEBITS_NO_UNROLL
    for (int dim = rank - 1; dim > 0; --dim) {
      const std::int64_t outer = index / sizes[dim];
      step(dim, index - outer * sizes[dim]);
      index = outer;
    }
    if (rank > 0) step(0, index);
    return result;
  }
};

}  // namespace samebits
