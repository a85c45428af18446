#include "cuda/gemm/launchers.h"
#include "cuda/kernels.h"

namespace samebits::gpu {
namespace {

thread_local PlanChooser plan_override = nullptr;

}  // namespace

void override_plans(PlanChooser choose) { plan_override = choose; }

void gemm(const Gpu& gpu, const GemmProblem& problem, Stream stream) {
  const GemmPlan plan = (plan_override != nullptr ? plan_override : choose_plan)(gpu, problem);
  switch (plan.kernel) {
    case GemmPlan::Kernel::kWgmma:
      return launch_wgmma(gpu, problem, plan, stream);
    case GemmPlan::Kernel::kMmaSync:
      return launch_mma_sync(gpu, problem, plan, stream);
  }
}

}  // namespace samebits::gpu
