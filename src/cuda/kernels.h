// The launchers. Each expects its GPU to be current.
#pragma once

#include "comm/collective.h"
#include "core/attention_problem.h"
#include "core/copy_problem.h"
#include "core/gemm_problem.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "cuda/runtime.h"

namespace samebits::gpu {

void gemm(const Gpu& gpu, const GemmProblem& problem, Stream stream);
void gemm(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, Stream stream);
void rows(const Gpu& gpu, const RowProblem& problem, Stream stream);
void sum_parts(const Gpu& gpu, const PartsProblem& problem, Stream stream);
void make_contiguous(const Gpu& gpu, const CopyProblem& problem, Stream stream);
void rope(const Gpu& gpu, const RopeProblem& problem, Stream stream);

namespace attention {
std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream);
}  // namespace attention

// Fills in Gpu::resident_clusters.
void measure_clusters(Gpu& gpu);

}  // namespace samebits::gpu
