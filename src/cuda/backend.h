#pragma once

#include <vector>

#include "core/backend.h"

namespace samebits::gpu {

// Throws, with the reason, if there is no such GPU or samebits cannot run on it.
Backend& backend(int index);

std::vector<int> usable_devices();

// For tests: has a GPU run as one that is not a Hopper would, or as itself again. Nothing may be
// using it.
void force_portable(int index, bool is_forced);

}  // namespace samebits::gpu
