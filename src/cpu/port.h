#pragma once

#include <memory>

#include "comm/port.h"

namespace samebits::cpu {

std::unique_ptr<Port> open_port();

// For tests: the groups that are made from now on have this many channels, as those of a GPU have
// several. A rank runs them one after another.
void force_channels(int channels);

}  // namespace samebits::cpu
