#pragma once

#include <vector>

#include "core/backend.h"

namespace samebits::gpu {

// Throws, with the reason, if there is no such GPU or samebits cannot run on it.
Backend& backend(int index);

std::vector<int> usable_devices();

}  // namespace samebits::gpu
