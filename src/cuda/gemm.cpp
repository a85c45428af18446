#include "cuda/gemm.h"

#include <map>
#include <tuple>

#include "core/fail.h"
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm/cost_model.h"
#include "cuda/sm90/gemm/launch.h"

namespace samebits::gpu {
namespace {

thread_local PlanChooser plan_override = nullptr;

// Weighing the candidates takes longer than a launch, so a thread remembers what it chose.
GemmPlan remembered_plan(const Gpu& gpu, const GemmProblem& p) {
  constexpr std::size_t kMostPlans = 4096;
  const auto key = plan_key(gpu, p);
  thread_local std::map<std::remove_const_t<decltype(key)>, GemmPlan> plans;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = choose_plan(gpu, p);
}

GemmPlan plan_for(const Gpu& gpu, const GemmProblem& problem) {
  require_kernel(gpu, "linear", problem, "MXFP8");
  return (plan_override != nullptr ? plan_override : remembered_plan)(gpu, problem);
}

void launch(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream) {
  switch (plan.kernel) {
    case GemmPlan::Kernel::kWgmma:
      return launch_wgmma(gpu, problem, plan, stream);
    case GemmPlan::Kernel::kMmaSync:
      return launch_mma_sync(gpu, problem, plan.width, stream);
    case GemmPlan::Kernel::kFma:
      return launch_fma(gpu, problem, plan.width, stream);
    case GemmPlan::Kernel::kStridedFp8:
      return launch_strided_fp8(gpu, problem, stream);
  }
}

}  // namespace

void require_kernel(const Gpu& gpu, std::string_view op, const GemmProblem& problem,
                    std::string_view instead) {
  if (problem.format == Format::kFp8 && !gpu.is_hopper()) {
    fail(op, "{} has other FP8 arithmetic than Hopper's, or none; use {}, or the CPU", gpu.name,
         instead);
  }
}

void override_plans(PlanChooser choose) { plan_override = choose; }

void gemm(const Gpu& gpu, const GemmProblem& problem, Stream stream) {
  launch(gpu, problem, plan_for(gpu, problem), stream);
}

void gemm(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, Stream stream) {
  const GemmPlan plan = plan_for(gpu, problem);
  prepare_x(gpu, prepare, problem, plan, stream);
  launch(gpu, problem, plan, stream);
}

}  // namespace samebits::gpu
