#pragma once

#include "cli/cases.h"

namespace samebits::cli {

// `evaluate`, for "experts" and "experts_backward": m tokens of width k each choose three of twelve
// experts that have n features. The op may go on with "/sigmoid", or with "/group/block".
std::vector<Tensor> evaluate_experts(const Case& c, const Evaluation& how);

}  // namespace samebits::cli
