#pragma once

#include <cstdint>

#include "core/operands.h"
#include "samebits/view.h"

namespace samebits {

// The arguments have been checked, and there is at least one token and one pair.
struct RopeProblem {
  struct Operand {
    Heads<const void> x;
    Heads<void> out;
    std::int64_t heads = 0;
  };

  DType dtype = DType::kFloat32;
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t pairs = 0;  // of each head
  Operand q;
  Operand k;
  Indices positions;
  const float* frequencies = nullptr;
  std::int64_t frequency_stride = 0;
  float factor = 1.0F;
};

}  // namespace samebits
