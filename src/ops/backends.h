#pragma once

#include "core/backend.h"

namespace samebits {

// Throws, with the reason, if samebits cannot run on `device`.
Backend& backend_for(Device device);

}  // namespace samebits
