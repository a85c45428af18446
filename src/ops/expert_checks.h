// What the steps of a mixture of experts check alike.
#pragma once

#include <string_view>

#include "core/expert_problems.h"
#include "ops/checks.h"
#include "samebits/experts.h"

namespace samebits {

// Rows are counted in an int, with room for a tile to overhang.
inline constexpr std::int64_t kMostExpertRows = std::int64_t{1} << 30;

template <class Void>
Matrix<Void> matrix_of(const BasicView<Void>& view) {
  return {view.data, view.dtype, view.strides[-2], view.strides[-1]};
}

// `layout` is the shape in words, such as "[rows, K]".
void check_rank(const Checks& check, std::string_view name, const Dims& shape, int rank,
                std::string_view layout);
// A well-formed matrix of bf16, fp16 or fp32.
void check_matrix(const Checks& check, std::string_view name, const ConstView& view,
                  std::string_view layout);

// The groups that `offsets` makes of that many rows.
Groups checked_groups(const Checks& check, const IndexView& offsets, std::int64_t rows);

// For checked arguments. The first has no output yet.
GroupedProblem weight_gradient_problem(const ConstView& gradient, const ConstView& x,
                                       const Groups& groups);
GatherProblem gather_problem(const View& out, const ConstView& x, const Indices& tokens);
void clear_other_rows(const View& out, const Groups& groups, Stream stream);

}  // namespace samebits
