// The launchers of the row kernels. Each expects its GPU to be current.
#pragma once

#include "core/copy_problem.h"
#include "core/gradient_problem.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu {

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream);
void sample(const Gpu& gpu, const SampleProblem& problem, Stream stream);
void score(const Gpu& gpu, const ScoreProblem& problem, Stream stream);
void row_gradients(const Gpu& gpu, const RowGradientProblem& problem, Stream stream);
// The second half of that, for a norm's weight.
void sum_weight_terms(const Gpu& gpu, const RowGradientProblem& problem, Stream stream);
void embedding_gradient(const Gpu& gpu, const EmbeddingGradientProblem& problem, Stream stream);
void make_contiguous(const Gpu& gpu, const CopyProblem& problem, Stream stream);
void rope(const Gpu& gpu, const RopeProblem& problem, Stream stream);

}  // namespace samebits::gpu
