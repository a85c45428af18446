#pragma once

#include <cstdint>

#include "core/index_space.h"
#include "samebits/view.h"

namespace samebits {

template <class Void>
struct RowOperand {
  Void* data = nullptr;  // null for an operand that is absent
  DType dtype = DType::kFloat32;
  std::int64_t stride = 0;  // along the row
};

// An operation on each row alone: a producer makes the row's values from x, and a sink writes them.
// The arguments have been checked, and there is at least one row.
struct RowProblem {
  enum class Producer : std::uint8_t { kIdentity, kRmsNorm, kAddRmsNorm, kSoftmax, kLogSoftmax };
  enum class Sink : std::uint8_t { kStore, kQuantizeToken, kMean };
  enum Operand { kX, kResidual, kOut, kTotal, kPerRow, kOperands };

  Producer producer = Producer::kIdentity;
  Sink sink = Sink::kStore;
  std::int64_t width = 0;
  RowOperand<const void> x;
  RowOperand<const void> residual;
  RowOperand<const void> weight;  // one row, shared by all
  RowOperand<void> out;
  RowOperand<void> total;    // x + residual
  RowOperand<void> per_row;  // one value for each row: its scale, or its mean
  std::int64_t count = 1;    // what a mean divides by
  float eps = 0.0F;
  IndexSpace<kOperands> rows;
};

}  // namespace samebits
