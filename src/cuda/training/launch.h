// The kernels of exact sums and of the optimizer, but for the products. The GPU has to be current.
#pragma once

#include "core/training_step.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::training {

void run(const Gpu& gpu, const RowTerms& problem, Stream stream);
void run(const Gpu& gpu, const SumReading& problem, Stream stream);
void run(const Gpu& gpu, const SquareTerms& problem, Stream stream);
void run(const Gpu& gpu, const RowChecksums& problem, Stream stream);
void run(const Gpu& gpu, const AdamWStep& step, Stream stream);

}  // namespace samebits::gpu::training
