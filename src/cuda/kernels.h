// The launchers. Each expects its GPU to be current.
#pragma once

#include "comm/exchange.h"
#include "core/gemm_problem.h"
#include "core/row_problem.h"
#include "cuda/runtime.h"

namespace samebits::gpu {

void gemm(const Gpu& gpu, const GemmProblem& problem, Stream stream);
void gemm(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, Stream stream);
void rows(const Gpu& gpu, const RowProblem& problem, Stream stream);
void collective(const Gpu& gpu, const HeapHandle& heap, const Collective& call, Stream stream);

// Loads the collectives' code now. A lazy load could wait for a peer's kernel that waits for it.
void load_collectives();

// Fills in Gpu::resident_clusters.
void measure_clusters(Gpu& gpu);

}  // namespace samebits::gpu
