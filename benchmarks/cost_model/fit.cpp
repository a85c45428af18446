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
    {"step_per_arriving_row", &Costs::step_per_arriving_row},
    {"load_latency", &Costs::load_latency},
    {"step_per_streamed_row", &Costs::step_per_streamed_row},
    {"throttling", &Costs::throttling},
    {"one_consumer_step", &Costs::one_consumer_step},
    {"one_consumer_step_per_column", &Costs::one_consumer_step_per_column},
    {"two_consumer_step", &Costs::two_consumer_step},
    {"two_consumer_step_per_column", &Costs::two_consumer_step_per_column},
    {"tile_per_shard", &Costs::tile_per_shard},
    {"tile_per_parked_column", &Costs::tile_per_parked_column},
    {"tile_per_stored_column", &Costs::tile_per_stored_column},
    {"memory_loss", &Costs::memory_loss},
    {"short_read_loss", &Costs::short_read_loss},
    {"last_tile_per_column", &Costs::last_tile_per_column},
    {"split", &Costs::split},
    {"split_per_column", &Costs::split_per_column},
    {"cluster_launch", &Costs::cluster_launch},
    {"crowded_launch", &Costs::crowded_launch},
    {"launch", &Costs::launch},
};
constexpr int kCount = std::size(kConstants);
static_assert(sizeof(Costs) == kCount * sizeof(double), "every constant needs a name here");

// The logarithm of the factor by which each constant has moved, which keeps them all positive.
using Moves = std::array<double, kCount>;
using SquareMatrix = std::array<Moves, kCount>;

// Holds a constant that the timings say nothing about where it started.
constexpr double kPriorWeight = 0.03;
// Of a wrong choice, against an error in the estimates.
constexpr double kRegretWeight = 1.5;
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

double estimate(const Measurements& measurements, const Model& model, const Case& c,
                const gpu::GemmPlan& plan) {
  return gpu::wgmma_cycles(measurements.gpu, c.problem, plan,
                           model.at(&gpu::costs_of(c.problem, plan)));
}

// The logarithm of the slowdown from the model's choice. So that it has a slope, the choice falls
// on each plan with a chance that shrinks by e for every 2% in its estimate.
double regret(const Case& c, const std::vector<double>& estimates) {
  constexpr double kSharpness = 50;
  const double least = std::ranges::min(estimates);
  const double fastest = std::ranges::min(c.timings, {}, &Timing::cycles).cycles;
  double chances = 0;
  double sum = 0;
  for (std::size_t i = 0; i < estimates.size(); ++i) {
    const double chance = std::pow(least / estimates[i], kSharpness);
    chances += chance;
    sum += chance * std::log(c.timings[i].cycles / fastest);
  }
  return sum / chances;
}

// Of the cases in which some plan has this table. Each case weighs the same.
std::vector<double> residuals_of(const Measurements& measurements, const Model& model,
                                 const Costs* table, double regret_weight) {
  constexpr double kLeastRegret = 1e-3;  // keeps the root's slope finite
  std::vector<double> residuals;
  for (const Case& c : measurements.cases) {
    const auto has_table = [&](const Timing& t) {
      return &gpu::costs_of(c.problem, t.plan) == table;
    };
    if (c.is_held_out || std::ranges::none_of(c.timings, has_table)) continue;
    std::vector<double> estimates;
    std::vector<double> times;
    for (const Timing& timing : c.timings) {
      times.push_back(timing.cycles);
      estimates.push_back(estimate(measurements, model, c, timing.plan));
      residuals.push_back(std::log(estimates.back() / timing.cycles) / std::sqrt(c.timings.size()));
    }
    // Perfect estimates have some too. A fit that could gain on them would overstate differences.
    const double excess = std::max(regret(c, estimates) - regret(c, times), 0.0);
    residuals.push_back(regret_weight *
                        (std::sqrt(excess + kLeastRegret) - std::sqrt(kLeastRegret)));
  }
  return residuals;
}

void fit_table(const Measurements& measurements, Model& model, const Costs* table,
               double regret_weight) {
  const Costs start = model.at(table);
  const Moves best = minimize([&](const Moves& moves) {
    model.at(table) = moved(start, moves);
    std::vector<double> residuals = residuals_of(measurements, model, table, regret_weight);
    for (const double move : moves) residuals.push_back(kPriorWeight * move);
    return residuals;
  });
  model.at(table) = moved(start, best);
}

}  // namespace

Model compiled_model() {
  Model model;
  for (const auto& [name, table] : kTables) model[table] = *table;
  return model;
}

Model fit(const Measurements& measurements, const Model& start) {
  // A table may leave out the launch, which decides nothing among its plans. Timings include it.
  constexpr double kUsualLaunch = 3000;
  Model model = start;
  for (auto& [table, costs] : model) {
    if (costs.launch == 0) costs.launch = kUsualLaunch;
  }
  // A regret has many local minima, so the estimates come close first.
  for (const double regret_weight : {0.0, kRegretWeight}) {
    for (const auto& [name, table] : kTables) fit_table(measurements, model, table, regret_weight);
  }
  for (auto& [table, costs] : model) {
    if (start.at(table).launch == 0) costs.launch = 0;
  }
  return model;
}

Slowdown slowdown(const Measurements& measurements, const Model& model, bool of_held_out) {
  Slowdown result;
  double sum_of_logs = 0;
  for (const Case& c : measurements.cases) {
    if (c.is_held_out != of_held_out || c.timings.empty()) continue;
    const auto estimated = [&](const Timing& t) {
      return estimate(measurements, model, c, t.plan);
    };
    const double ratio = std::ranges::min(c.timings, {}, estimated).cycles /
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
      source += formatted("    .{} = {:g},\n", name,
                          std::stod(formatted("{:.3g}", model.at(table).*constant)));
    }
    source += "};\n\n";
  }
  return source;
}

}  // namespace samebits::cost_model
