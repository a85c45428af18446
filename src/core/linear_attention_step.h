#pragma once

#include <variant>

#include "core/convolution_steps.h"
#include "core/delta_steps.h"

namespace samebits {

using CorrectionScans = ScanPair<arith::CorrectionScan, arith::AdjointScan>;
using TransposedScans = ScanPair<arith::ReadScan, arith::WriteScan>;

// Its arguments have been checked, and it has at least one sequence.
using LinearAttentionStep =
    std::variant<ConvolutionStep, ConvolutionWeightGradients, ConvolutionInputGradients, FactorStep,
                 ScanProblem<arith::ForwardScan>, CorrectionScans, TransposedScans, TokenGradients,
                 DecayGradients>;

}  // namespace samebits
