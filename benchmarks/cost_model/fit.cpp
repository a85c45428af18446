#include "cost_model/fit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/format.h"
#include "cuda/sm90/gemm/fitted_costs.h"

namespace samebits::cost_model {
namespace {

using gpu::Costs;

constexpr std::pair<const char*, const Costs*> kTables[] = {
    {"kPlainCosts", &gpu::kPlainCosts},           {"kFp8AtEndCosts", &gpu::kFp8AtEndCosts},
    {"kFp8ByPanelCosts", &gpu::kFp8ByPanelCosts}, {"kFp8ByColumnCosts", &gpu::kFp8ByColumnCosts},
    {"kMxfp8RowsCosts", &gpu::kMxfp8RowsCosts},   {"kMxfp8ColumnsCosts", &gpu::kMxfp8ColumnsCosts},
};

constexpr std::pair<const char*, double Costs::*> kConstants[] = {
    {"step_per_shared_row", &Costs::step_per_shared_row},
    {"step_per_weight_row", &Costs::step_per_weight_row},
    {"step_per_activation_row", &Costs::step_per_activation_row},
    {"step_per_scattered_activation_row", &Costs::step_per_scattered_activation_row},
    {"load_latency", &Costs::load_latency},
    {"one_consumer_step", &Costs::one_consumer_step},
    {"one_consumer_step_per_column", &Costs::one_consumer_step_per_column},
    {"two_consumer_step", &Costs::two_consumer_step},
    {"two_consumer_step_per_column", &Costs::two_consumer_step_per_column},
    {"tile_per_shard", &Costs::tile_per_shard},
    {"tile_per_parked_column", &Costs::tile_per_parked_column},
    {"tile_per_stored_column", &Costs::tile_per_stored_column},
    {"last_tile_per_chunk", &Costs::last_tile_per_chunk},
    {"last_tile_per_column", &Costs::last_tile_per_column},
    {"cluster_launch", &Costs::cluster_launch},
    {"launch", &Costs::launch},
};
constexpr int kCount = std::size(kConstants);
static_assert(sizeof(Costs) == kCount * sizeof(double), "every constant needs a name here");

// The logarithm of the factor by which each constant has moved, which keeps them all positive.
using Moves = std::array<double, kCount>;
using SquareMatrix = std::array<Moves, kCount>;

// Holds a constant that the timings say nothing about where it started.
constexpr double kPriorWeight = 0.03;
constexpr int kIterations = 40;

// `a` is positive definite, so it needs no pivots.
Moves solve(SquareMatrix a, Moves b) {
  for (int i = 0; i < kCount; ++i) {
    for (int row = 0; row < kCount; ++row) {
      if (row == i) continue;
      const double factor = a[row][i] / a[i][i];
      for (int column = i; column < kCount; ++column) a[row][column] -= factor * a[i][column];
      b[row] -= factor * b[i];
    }
  }
  for (int i = 0; i < kCount; ++i) b[i] /= a[i][i];
  return b;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Costs moved(Costs costs, const Moves& moves) {
  for (int i = 0; i < kCount; ++i) costs.*kConstants[i].second *= std::exp(moves[i]);
  return costs;
}

// Levenberg-Marquardt, with derivatives from differences.
template <class Residuals>
Moves minimize(Residuals residuals_at) {
  constexpr double kNudge = 1e-5;
  Moves moves{};
  std::vector<double> residuals = residuals_at(moves);
  double damping = 1;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    std::array<std::vector<double>, kCount> slopes;
    for (int i = 0; i < kCount; ++i) {
      Moves nudged = moves;
      nudged[i] += kNudge;
      slopes[i] = residuals_at(nudged);
      std::ranges::transform(slopes[i], residuals, slopes[i].begin(),
                             [](double to, double from) { return (to - from) / kNudge; });
    }
    SquareMatrix normal{};
    Moves gradient{};
    for (int i = 0; i < kCount; ++i) {
      for (int j = 0; j < kCount; ++j) normal[i][j] = dot(slopes[i], slopes[j]);
      normal[i][i] += damping;
      gradient[i] = dot(slopes[i], residuals);
    }
    Moves trial = solve(normal, gradient);
    for (int i = 0; i < kCount; ++i) trial[i] = moves[i] - trial[i];
    std::vector<double> of_trial = residuals_at(trial);
    const bool is_better = dot(of_trial, of_trial) < dot(residuals, residuals);
    damping *= is_better ? 0.3 : 5;
    if (!is_better) continue;
    moves = trial;
    residuals = std::move(of_trial);
  }
  return moves;
}

Costs fit_table(const Measurements& measurements, const Costs* table, Costs start) {
  std::vector<std::pair<const GemmProblem*, const Timing*>> samples;
  for (const Case& c : measurements.cases) {
    for (const Timing& timing : c.timings) {
      if (!c.is_held_out && &gpu::costs_of(c.problem, timing.plan) == table) {
        samples.emplace_back(&c.problem, &timing);
      }
    }
  }
  // A table may leave out the launch, which decides nothing among its plans. Timings include it.
  constexpr double kUsualLaunch = 6000;
  const bool omits_launch = start.launch == 0;
  if (omits_launch) start.launch = kUsualLaunch;

  Costs fitted = moved(start, minimize([&](const Moves& moves) {
                         const Costs costs = moved(start, moves);
                         std::vector<double> residuals;
                         residuals.reserve(samples.size() + kCount);
                         for (const auto& [problem, timing] : samples) {
                           const double cycles =
                               gpu::wgmma_cycles(measurements.gpu, *problem, timing->plan, costs);
                           residuals.push_back(std::log(cycles / timing->cycles));
                         }
                         for (const double move : moves) residuals.push_back(kPriorWeight * move);
                         return residuals;
                       }));
  if (omits_launch) fitted.launch = 0;
  return fitted;
}

}  // namespace

Model compiled_model() {
  Model model;
  for (const auto& [name, table] : kTables) model[table] = *table;
  return model;
}

Model fit(const Measurements& measurements, Model start) {
  for (auto& [table, costs] : start) costs = fit_table(measurements, table, costs);
  return start;
}

Slowdown slowdown(const Measurements& measurements, const Model& model, bool of_held_out) {
  Slowdown result;
  double sum_of_logs = 0;
  for (const Case& c : measurements.cases) {
    if (c.is_held_out != of_held_out || c.timings.empty()) continue;
    const auto estimate = [&](const Timing& timing) {
      return gpu::wgmma_cycles(measurements.gpu, c.problem, timing.plan,
                               model.at(&gpu::costs_of(c.problem, timing.plan)));
    };
    const double ratio = std::ranges::min(c.timings, {}, estimate).cycles /
                         std::ranges::min(c.timings, {}, &Timing::cycles).cycles;
    sum_of_logs += std::log(ratio);
    result.worst = std::max(result.worst, ratio);
    ++result.cases;
  }
  result.mean = std::exp(sum_of_logs / std::max(result.cases, 1));
  return result;
}

std::string source_of(const Model& model) {
  std::string source;
  for (const auto& [table_name, table] : kTables) {
    source += formatted("inline constexpr Costs {}{{\n", table_name);
    for (const auto& [name, constant] : kConstants) {
      source += formatted("    .{} = {:.5g},\n", name, model.at(table).*constant);
    }
    source += "};\n\n";
  }
  return source;
}

}  // namespace samebits::cost_model
