// Times the plans of real models' layers on the first GPU, which has to be a Hopper.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "cost_model/fit.h"

namespace samebits::cost_model {

struct SweepOptions {
  std::vector<std::int64_t> rows;
  std::chrono::duration<double> time_per_case;  // which decides how many plans are timed
  std::chrono::seconds time_limit;              // after which no case is started
};

Measurements sweep(const SweepOptions& options);

}  // namespace samebits::cost_model
