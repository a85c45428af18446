// The layer on a world of ranks: linear with its reduce-scatter, RMSNorm, quantize, all-gather.
#pragma once

#include <span>

#include "cli/footprint.h"
#include "cli/layer.h"

namespace samebits::cli {

struct Repeats {
  int warmup = 0;
  int timed = 1;
};

struct JobResult {
  Output output;  // M rows on the CPU
  std::string digest;
  bool ranks_agree = true;  // whether every rank gathered the same rows
  double milliseconds = 0;  // the median pass
};

// A rank runs on each of the devices, and copies the inputs there if they are elsewhere.
JobResult run_job(const Layer& layer, const Inputs& inputs, std::span<const Device> devices,
                  const Repeats& repeats);
// On the device that the inputs are on.
JobResult run_job(const Layer& layer, const Inputs& inputs, int world_size, const Repeats& repeats);

// In floating point, since the sizes have yet to be shown to be sane.
Footprint footprint(const Layer& layer, int world_size, Device device);

}  // namespace samebits::cli
