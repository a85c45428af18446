#pragma once

#include <string>
#include <vector>

#include "samebits/view.h"

namespace samebits::cli {

// XXH3-128, in hexadecimal, of the bytes of contiguous views on the CPU, one after another.
std::string digest_of(const std::vector<ConstView>& parts);

}  // namespace samebits::cli
