#pragma once

#include <cstdint>

#include "core/index_space.h"
#include "core/scales.h"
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

// What a product's operands are.
enum class Format : std::uint8_t {
  kPlain,  // of one type: bf16, fp16 or fp32
  kFp8,    // e4m3, with fp32 scales
  kMxfp8,  // x is bf16, and w is e4m3 with E8M0 scales
};

// out[m, n] = alpha * x[m, k] @ w[n, k]^T + beta * addend[m, n], for each item of a batch. The
// arguments have been checked, and the output is not empty.
struct GemmProblem {
  enum Operand { kX, kW, kOut, kAddend, kXScales, kOperands };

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
  Format format = Format::kPlain;
  bool scales_each_chain = false;  // for FP8: either operand has groups
  Scales x_scales;
  Scales w_scales;
  IndexSpace<kOperands> batch;

  SAMEBITS_HD std::int64_t shard_length() const { return k / shards; }
  SAMEBITS_HD bool has_addend() const { return addend.data != nullptr; }
  // For FP8: x's scales in the item of the batch that has these offsets.
  SAMEBITS_HD Scales x_scales_of(const IndexSpace<kOperands>::Offsets& offsets) const {
    Scales scales = x_scales;
    scales.data = static_cast<const float*>(scales.data) + offsets.of[kXScales];
    return scales;
  }
  // Whether the first chain has to go through arith::join_addend, if only with a zero.
  SAMEBITS_HD bool joins() const { return has_addend() || alpha != 1.0F; }
};

}  // namespace samebits
