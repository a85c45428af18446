#pragma once

#include <cstdint>

#include "core/index_space.h"
#include "samebits/view.h"

namespace samebits {

template <class Void>
struct Matrix {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  SAMEBITS_HD std::int64_t at(std::int64_t row, std::int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

// out[m, n] = alpha * x[m, k] @ w[n, k]^T + beta * addend[m, n], for each item of a batch. The
// arguments have been checked, and the output is not empty.
struct GemmProblem {
  enum Operand { kX, kW, kOut, kAddend, kOperands };

  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t shards = 1;
  Matrix<const void> x;
  Matrix<const void> w;
  Matrix<void> out;
  Matrix<const void> addend;  // none if its data is null
  float alpha = 1.0F;
  float beta = 1.0F;
  IndexSpace<kOperands> batch;

  SAMEBITS_HD std::int64_t shard_length() const { return k / shards; }
  SAMEBITS_HD bool has_addend() const { return addend.data != nullptr; }
  // Whether the first chain has to go through arith::join_addend, if only with a zero.
  SAMEBITS_HD bool joins() const { return has_addend() || alpha != 1.0F; }
};

}  // namespace samebits
