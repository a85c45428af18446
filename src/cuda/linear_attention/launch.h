// The kernels of the gated delta rule and the short convolution, for any GPU. Each launcher expects
// its GPU to be current.
#pragma once

#include "core/linear_attention_step.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::linear_attention {

void run(const Gpu& gpu, const ConvolutionStep& step, Stream stream);
void run(const Gpu& gpu, const ConvolutionWeightGradients& step, Stream stream);
void run(const Gpu& gpu, const ConvolutionInputGradients& step, Stream stream);
void run(const Gpu& gpu, const FactorStep& step, Stream stream);
void run(const Gpu& gpu, const TokenGradients& step, Stream stream);
void run(const Gpu& gpu, const DecayGradients& step, Stream stream);
void run(const Gpu& gpu, const ScanProblem<arith::ForwardScan>& scan, Stream stream);
void run(const Gpu& gpu, const CorrectionScans& scans, Stream stream);
void run(const Gpu& gpu, const TransposedScans& scans, Stream stream);

}  // namespace samebits::gpu::linear_attention
