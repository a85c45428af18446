// Fits the cost model's constants to timings. It needs no GPU.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cuda/sm90/gemm/cost_model.h"

namespace samebits::cost_model {

struct Timing {
  gpu::GemmPlan plan;  // for wgmma
  double cycles;
};

// One GEMM, timed with several plans.
struct Case {
  GemmProblem problem;
  bool is_held_out;  // from the fit, so that it can judge the result
  std::vector<Timing> timings;
};

struct Measurements {
  gpu::Gpu gpu;
  std::vector<Case> cases;
};

// For each table of fitted_costs.h, the values that take its place.
using Model = std::map<const gpu::Costs*, gpu::Costs>;

Model compiled_model();

// Least squares on the logarithm of time and on the slowdown, from `start`, over the cases that are
// not held out. A constant that starts at 0 stays 0.
Model fit(const Measurements& measurements, const Model& start);

// The time of the plan that a model picks, over that of the fastest plan that was timed.
struct Slowdown {
  int cases = 0;
  double mean = 1;  // geometric
  double worst = 1;
};
Slowdown slowdown(const Measurements& measurements, const Model& model, bool of_held_out);

// The tables, as fitted_costs.h has them.
std::string source_of(const Model& model);

}  // namespace samebits::cost_model
