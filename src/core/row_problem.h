#pragma once

#include <cstdint>

#include "arith/formulas.h"
#include "core/index_space.h"
#include "core/scales.h"
#include "samebits/activation.h"
#include "samebits/view.h"

namespace samebits {

template <class Void>
struct RowOperand {
  Void* data = nullptr;  // null for an operand that is absent
  DType dtype = DType::kFloat32;
  std::int64_t stride = 0;  // along the row
};

// An operation on rows: a producer makes each row's values from x, and a sink writes them. The
// arguments have been checked, and there is at least one row.
struct RowProblem {
  enum class Producer : std::uint8_t {
    kIdentity,
    kActivation,
    kSoftcap,
    kAdd,
    kRmsNorm,
    kAddRmsNorm,
    kAffineNorm,  // see arith::normalize_affine; of x, plus the second operand if there is one
    kSoftmax,
    kLogSoftmax,
    kDequantize,
  };
  enum class Sink : std::uint8_t {
    kStore,
    kMean,
    kQuantize,
    kMeasure,  // on the GPU, the first of two passes for Scheme::kTensor: writes only the scale
    kRoundToMxfp8,  // quantizes, and stores what that widens to in bf16
  };
  enum Operand { kX, kSecond, kOut, kTotal, kSummary, kOperands };

  Producer producer = Producer::kIdentity;
  Sink sink = Sink::kStore;
  Scheme scheme = Scheme::kToken;  // of x or of out, whichever is quantized
  bool interleaves = false;        // out is for the GPU's MXFP8 product: see WideningChain
  Activation activation{};         // for Producer::kActivation
  bool centers = false;            // the norm is LayerNorm
  std::int64_t width = 0;
  RowOperand<const void> x;
  RowOperand<const void> second;  // what is added to x, or what a gate multiplies
  RowOperand<const void> weight;  // one row, shared by all
  RowOperand<const void> bias;    // the same, and of its type even if either is absent
  RowOperand<void> out;
  RowOperand<void> total;    // x + residual
  RowOperand<void> summary;  // a row's mean, or its scales; only read if they are given
  std::int64_t count = 1;    // what a mean divides by
  float eps = 0.0F;
  // What is added to each weight; -0 changes none. For kAffineNorm an absent weight is all zeros.
  float weight_offset = -0.0F;
  arith::Softcap softcap;
  IndexSpace<kOperands> rows;
  // For Scheme::kBlock, the rows of each matrix. Their summaries are `band_stride` apart for each
  // band, which `rows` cannot express.
  std::int64_t matrix_rows = 0;
  std::int64_t band_stride = 0;

  using Offsets = IndexSpace<kOperands>::Offsets;

  SAMEBITS_HD Offsets offsets(std::int64_t row) const {
    Offsets result = rows.offsets(row);
    if (band_stride != 0) result.of[kSummary] += (row % matrix_rows >> kBandShift) * band_stride;
    return result;
  }

  template <class Scale>
  SAMEBITS_HD Scale& scale(const Offsets& row, std::int64_t group) const {
    return static_cast<Scale*>(summary.data)[row.of[kSummary] + group * summary.stride];
  }

  // The type that the producer rounds to.
  DType value_dtype() const { return producer == Producer::kDequantize ? out.dtype : x.dtype; }
};

}  // namespace samebits
