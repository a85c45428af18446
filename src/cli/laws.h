// Trials of the seven laws.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/cases.h"

namespace samebits::cli {

struct Verdict {
  int comparisons = 0;
  std::string broken_by;  // the first comparison that failed, or nothing
};

using Devices = std::span<const Device>;

// The devices that a world's ranks are dealt to in turn.
using Placement = std::vector<Device>;

// Each device alone, and then together the GPUs of each kind of which there are several.
std::vector<Placement> placements(std::span<const DeviceInfo> devices);
// "cuda:0", or "cuda:0+cuda:1".
std::string to_string(const Placement& placement);

Verdict try_batch_law(std::span<const Case> cases, Devices devices);
Verdict try_rank_law(std::span<const Placement> placements);
Verdict try_split_law(std::span<const Placement> placements);
Verdict try_fusion_law(std::span<const Case> cases, Devices devices);
Verdict try_training_law(std::span<const Placement> placements);
// These two are for devices that match the CPU.
Verdict try_device_law(std::span<const Case> cases, Devices devices);
Verdict try_release_law(std::span<const Case> cases, Devices devices);

}  // namespace samebits::cli
