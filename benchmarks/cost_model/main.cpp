// Makes the GEMM's cost model again: times many plans, fits the constants, and prints the tables
// for src/cuda/sm90/gemm/fitted_costs.h. Take them only if they pick better plans for the held-out
// layers.
#include <iostream>
#include <string_view>

#include "core/format.h"
#include "cost_model/sweep.h"
#include "samebits/error.h"

namespace {

using namespace samebits;
using namespace samebits::cost_model;
using namespace std::chrono_literals;

constexpr std::string_view kUsage =
    "usage: samebits_cost_model [--short] > tables.txt\n"
    "  --short  times a sample of the plans, for at most 25 seconds\n";

void report(const Measurements& measurements, std::string_view name, const Model& model) {
  for (const bool held_out : {false, true}) {
    const auto [cases, mean, worst] = slowdown(measurements, model, held_out);
    std::cerr << formatted("{} constants, {} {} cases: mean {:.3f}, worst {:.3f}\n", name, cases,
                           held_out ? "held-out" : "training", mean, worst);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const bool is_short = argc == 2 && std::string_view(argv[1]) == "--short";
  if (argc > 1 && !is_short) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    const Measurements measurements =
        sweep(is_short ? SweepOptions{{16, 200, 1024}, 15ms, 25s}
                       : SweepOptions{{1, 16, 48, 96, 128, 200, 256, 333, 512, 777, 1024, 2048,
                                       3000, 4096, 8192},
                                      25ms,
                                      1h});
    const Model fitted = fit(measurements, compiled_model());
    std::cerr << "On " << measurements.gpu.name
              << ", the time of the chosen plan over that of the fastest one timed:\n";
    report(measurements, "current", compiled_model());
    report(measurements, "new", fitted);
    std::cout << source_of(fitted);
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
