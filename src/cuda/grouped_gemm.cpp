#include "cuda/grouped_gemm.h"

#include <utility>

#include "cuda/gemm.h"
#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm/launch.h"
#include "cuda/sm90/grouped/launch.h"

namespace samebits::gpu {
namespace {

thread_local GroupedPlanPicker plan_override;

}  // namespace

void override_grouped_plans(GroupedPlanPicker pick) { plan_override = std::move(pick); }

GroupedFusions fusions(const Gpu& gpu, const GroupedProblem& problem) {
  const GemmProblem& whole = problem.whole;
  const auto major = grouped_major(gpu, problem);
  return {.gathers = major && can_gather(problem),
          .gates = major == Major::kK && whole.format == Format::kPlain && !whole.has_addend() &&
                   whole.n % 16 == 0};
}

void grouped_gemm(const Gpu& gpu, const GroupedProblem& problem, Stream stream) {
  require_kernel(gpu, "grouped_linear", problem.whole, "16-bit weights");
  if (const auto major = grouped_major(gpu, problem)) {
    const GroupedPlan plan = plan_override ? plan_override(grouped_plans(gpu, problem, *major))
                                           : choose_grouped_plan(gpu, problem, *major);
    launch_wgmma(gpu, problem, plan, stream);
  } else if (problem.whole.format == Format::kFp8) {
    launch_strided_fp8(gpu, problem, stream);
  } else if (problem.whole.x.dtype == DType::kFloat32) {
    launch_fma(gpu, problem, stream);
  } else {
    launch_mma_sync(gpu, problem, stream);
  }
}

void training::run(const Gpu& gpu, const ProductTerms& problem, Stream stream) {
  if (fits_wgmma(gpu, problem)) {
    launch_wgmma(gpu, problem, stream);
  } else {
    launch_mma_sync(gpu, problem, stream);
  }
}

}  // namespace samebits::gpu
