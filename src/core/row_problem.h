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
  enum class Producer : std::uint8_t { kIdentity, kRmsNorm };
  enum class Sink : std::uint8_t { kStore, kQuantizeToken };
  enum Operand { kX, kOut, kScale, kOperands };

  Producer producer = Producer::kIdentity;
  Sink sink = Sink::kStore;
  std::int64_t width = 0;
  RowOperand<const void> x;
  RowOperand<const void> weight;  // one row, shared by all
  RowOperand<void> out;
  float* scale = nullptr;
  float eps = 0.0F;
  IndexSpace<kOperands> rows;
};

}  // namespace samebits
