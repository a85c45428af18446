// What the plain and the quantized products share on their way to a GemmProblem.
#pragma once

#include <optional>

#include "core/gemm_problem.h"
#include "ops/checks.h"
#include "samebits/matmul.h"

namespace samebits {

// All of `linear`'s checks but those of x and the weight each alone, which come before it.
void check_linear(const Checks& check, const View& out, const ConstView& x, const ConstView& weight,
                  const LinearOptions& options);

// For checked arguments. `quantized` is `a` with its scales, if the product is to apply those.
std::optional<GemmProblem> product(const View& out, const ConstView& a, const ConstView& b,
                                   const MatmulOptions& options,
                                   const ConstQuantizedView* quantized = nullptr);

// Those of the last two dimensions.
Scales scales_of(const ConstQuantizedView& view);

}  // namespace samebits
