// What the plain and the quantized products share on their way to a GemmProblem.
#pragma once

#include <optional>
#include <vector>

#include "core/gemm_problem.h"
#include "core/row_problem.h"
#include "ops/checks.h"
#include "ops/workspace.h"
#include "samebits/group.h"
#include "samebits/matmul.h"

namespace samebits {

// All of `linear`'s checks but those of x and the weight each alone, which come before it. `out`
// has the rows of one of `owners` ranks.
void check_linear(const Checks& check, const View& out, const ConstView& x, const ConstView& weight,
                  const LinearOptions& options, int owners = 1);
// All of them.
void check_operands(const Checks& check, const View& out, const Operand& x, const Operand& weight,
                    const LinearOptions& options, int owners = 1);

// Null for a plain one.
inline const ConstQuantizedView* quantized(const Operand& operand) {
  return std::get_if<ConstQuantizedView>(&operand);
}
// Room for an x of this shape, quantized by groups.
QuantizedView take_groups(Workspace& workspace, const Dims& shape);
const ConstView& data_of(const Operand& operand);
std::vector<ConstView> tensors_of(const View& out, const Operand& x, const Operand& weight,
                                  const LinearOptions& options);
// What the length of a shard has to be a multiple of.
std::int64_t shard_multiple(const Operand& x, const Operand& weight);

struct LinearProblem {
  std::optional<RowProblem> prepare;  // absent too if the workspace only counts
  std::optional<GemmProblem> gemm;
};
// For checked arguments.
LinearProblem linear_problem(const View& out, const Operand& x, const Operand& weight,
                             const LinearOptions& options, Workspace& workspace);

// `linear` and `linear_workspace_bytes`, for whichever operands they are.
void run_linear(const View& out, const Operand& x, const Operand& weight, Stream stream,
                const LinearOptions& options);
std::int64_t workspace_bytes_of(const Operand& x, const Operand& weight);

// For checked arguments. `quantized` is `a` with its scales, if the product is to apply those.
std::optional<GemmProblem> product(const View& out, const ConstView& a, const ConstView& b,
                                   const MatmulOptions& options,
                                   const ConstQuantizedView* quantized = nullptr);

// Those of the last two dimensions.
Scales scales_of(const ConstQuantizedView& view);

}  // namespace samebits
