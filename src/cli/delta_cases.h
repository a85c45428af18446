#pragma once

#include "cli/cases.h"

namespace samebits::cli {

// `evaluate`, for "delta_net" and "delta_net_backward": m sequences of n tokens go through a short
// convolution and the gated delta rule. They have one key head of size k, and two heads of 40.
std::vector<Tensor> evaluate_delta_net(const Case& c, const Evaluation& how);

}  // namespace samebits::cli
