// Products in which each expert has its own rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/gemm_problem.h"
#include "core/integer.h"
#include "core/operands.h"

namespace samebits {

struct RowRange {
  int first = 0;
  int end = 0;

  SAMEBITS_HD int size() const { return end - first; }
};

// Which of `rows` rows each of `count` experts has. The offsets are in the device's memory.
struct Groups {
  Indices offsets;
  int count = 0;
  int rows = 0;

  // Within the rows, whatever the offsets hold.
  SAMEBITS_HD int start(int group) const {
    return static_cast<int>(lesser(greater(offsets.at(group), 0), rows));
  }

  // Empty past the last group.
  SAMEBITS_HD RowRange range(int group) const {
    if (group >= count) return {};
    const int first = start(group);
    return {first, greater(start(group + 1), first)};
  }

  // How many tiles of this height the groups need, however their rows are divided.
  std::int64_t most_tiles_down(int height) const {
    return std::int64_t{lesser(count, rows)} + rows / height;
  }
};

// A product for each group, of its own part of `whole`.
struct GroupedProblem {
  GemmProblem whole;  // with no batch, and with the first group's matrices
  Groups groups;
  // If so the groups divide K, and each has its own output. If not they divide M, and each has its
  // own w and addend.
  bool cuts_k = false;
  // From one group's to the next.
  std::int64_t out_stride = 0;
  std::int64_t w_stride = 0;
  std::int64_t w_scale_stride = 0;
  std::int64_t addend_stride = 0;

  // These two are set only as Backend::fusions allows. Row r of x is then row tokens[r] of a matrix
  // that has `token_count`, and the output is silu_mul of the product.
  Indices tokens;
  int token_count = 0;
  bool gates = false;

  // Field by field, so that a kernel never copies a batch.
  SAMEBITS_HD GemmProblem part(int group, RowRange range) const {
    const int row = cuts_k ? 0 : range.first;
    const int k = cuts_k ? range.first : 0;
    GemmProblem p;
    p.m = cuts_k ? whole.m : range.size();
    p.n = whole.n;
    p.k = cuts_k ? range.size() : whole.k;
    p.x = moved(whole.x, whole.x.at(row, k));
    p.w = moved(whole.w, group * w_stride + whole.w.at(0, k));
    p.out = moved(whole.out, group * out_stride + whole.out.at(row, 0));
    p.addend = moved(whole.addend, group * addend_stride);
    p.format = whole.format;
    p.scales_each_chain = whole.scales_each_chain;
    p.x_scales = moved(whole.x_scales, row * whole.x_scales.row_stride);
    p.w_scales = moved(whole.w_scales, group * w_scale_stride);
    return p;
  }

 private:
  template <class Void>
  SAMEBITS_HD static Matrix<Void> moved(Matrix<Void> matrix, std::int64_t elements) {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    if (matrix.data != nullptr) {
      matrix.data = static_cast<Byte*>(matrix.data) + elements * size_of(matrix.dtype);
    }
    return matrix;
  }

  SAMEBITS_HD static Scales moved(Scales scales, std::int64_t elements) {
    if (scales.data != nullptr) scales.data = static_cast<const float*>(scales.data) + elements;
    return scales;
  }
};

// Which steps around a grouped product a device does in the same kernel.
struct GroupedFusions {
  bool gathers = false;
  bool gates = false;
};

}  // namespace samebits
