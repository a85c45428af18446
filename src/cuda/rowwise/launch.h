// The launchers of the row kernels. Each expects its GPU to be current.
#pragma once

#include "core/copy_problem.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu {

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream);
void sample(const Gpu& gpu, const SampleProblem& problem, Stream stream);
void make_contiguous(const Gpu& gpu, const CopyProblem& problem, Stream stream);
void rope(const Gpu& gpu, const RopeProblem& problem, Stream stream);

}  // namespace samebits::gpu
