// The fit of the cost model, on timings that a known model has made.
#include <gtest/gtest.h>

#include "cost_model/fit.h"
#include "cuda/sm90/gemm/fitted_costs.h"

namespace samebits::cost_model {
namespace {

using gpu::Costs;
using gpu::kPlainCosts;

// A GPU with slow lone consumers and clusters, on which the compiled constants pick poor plans.
Costs true_costs() {
  Costs costs = kPlainCosts;
  costs.one_consumer_step *= 3;
  costs.step_per_weight_row *= 0.5;
  costs.cluster_launch *= 4;
  costs.launch = 5000;
  return costs;
}

Measurements synthetic_timings() {
  Measurements all;
  all.gpu.major = 9;
  all.gpu.multiprocessors = 132;
  all.gpu.shared_memory = 227 << 10;
  all.gpu.memory_bytes_per_second = 3.35e12;
  all.gpu.resident_clusters = {0, 132, 66, 0, 32};
  for (const auto& [n, k] : {std::pair{6144, 4096}, {1280, 8192}, {5120, 2048}}) {
    for (const int m : {16, 48, 96, 128, 200, 333, 512, 777, 1024, 3000}) {
      Case& c = all.cases.emplace_back();
      c.is_held_out = n == 5120;
      GemmProblem& p = c.problem;
      p.m = m;
      p.n = n;
      p.k = k;
      p.shards = 8;
      p.x = p.w = {nullptr, DType::kBFloat16, k, 1};
      p.out = {nullptr, DType::kBFloat16, n, 1};
      for (const gpu::GemmPlan& plan : gpu::candidate_plans(all.gpu, p)) {
        if (plan.kernel != gpu::GemmPlan::Kernel::kWgmma) continue;
        c.timings.push_back({plan, gpu::wgmma_cycles(all.gpu, p, plan, true_costs())});
      }
    }
  }
  return all;
}

TEST(CostModelFit, RecoversTheConstantsAndPicksWellForHeldOutLayers) {
  const Measurements timings = synthetic_timings();
  const Model fitted = fit(timings, compiled_model());
  const Costs& costs = fitted.at(&kPlainCosts);
  for (const auto constant : {&Costs::one_consumer_step, &Costs::step_per_weight_row,
                              &Costs::cluster_launch, &Costs::tile_per_shard}) {
    EXPECT_NEAR(costs.*constant / true_costs().*constant, 1, 0.05);
  }
  EXPECT_EQ(costs.launch, 0);
  EXPECT_GT(slowdown(timings, compiled_model(), true).worst, 1.05);
  EXPECT_LT(slowdown(timings, fitted, true).worst, 1.01);
}

TEST(CostModelFit, IgnoresHeldOutLayers) {
  Measurements timings = synthetic_timings();
  for (Case& c : timings.cases) c.is_held_out = true;
  EXPECT_EQ(source_of(fit(timings, compiled_model())), source_of(compiled_model()));
}

}  // namespace
}  // namespace samebits::cost_model
