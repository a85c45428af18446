#pragma once

#include <memory>

#include "comm/port.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu {

std::unique_ptr<Port> open_port(const Gpu& gpu);

}  // namespace samebits::gpu
