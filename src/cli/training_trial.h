// The trial of law 7: a few steps of training a seeded linear layer.
#pragma once

#include <span>
#include <string>

#include "samebits/device.h"

namespace samebits::cli {

struct TrainingLayout {
  int micro_batch = 1;  // in sequences
  int padding = 0;      // rows before each sequence
  bool is_reversed = false;
};

// Of the weights after training, with a replica on each of the devices, of which there are at
// most 4.
std::string trained_digest(const TrainingLayout& layout, std::span<const Device> replicas);

}  // namespace samebits::cli
