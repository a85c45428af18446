#pragma once

#include "core/backend.h"

namespace samebits::cpu {

Backend& backend();

}  // namespace samebits::cpu
