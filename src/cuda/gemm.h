// Runs a GEMM with the kernel that the cost model picks. The GPU has to be current.
#pragma once

#include "core/gemm_problem.h"
#include "core/row_problem.h"
#include "cuda/sm90/gemm/plan.h"

namespace samebits::gpu {

void gemm(const Gpu& gpu, const GemmProblem& problem, Stream stream);
void gemm(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, Stream stream);

// For tests and benchmarks: on this thread, `choose` takes the place of choose_plan. Null ends it.
using PlanChooser = GemmPlan (*)(const Gpu& gpu, const GemmProblem& problem);
void override_plans(PlanChooser choose);

// Throws if this GPU has no kernel for the problem's format.
void require_kernel(const Gpu& gpu, std::string_view op, const GemmProblem& problem,
                    std::string_view instead);

}  // namespace samebits::gpu
