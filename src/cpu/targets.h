// Which of Highway's targets the kernels are built for. Include this before any Highway header.
#pragma once

// The kernels keep vectors in arrays, which those of no fixed size do not allow.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <string>
#include <string_view>
#include <vector>

#include "samebits/error.h"

namespace samebits::cpu {

// The two that are exported are no part of the API. They let tests switch the library that ships.

// The instruction sets that this build has kernels for and this processor runs, best first.
SAMEBITS_API std::vector<std::string> instruction_sets();

// The one that the kernels run.
std::string instruction_set();

// For tests: makes the kernels run one of instruction_sets(), or the best again if `name` is empty.
// No kernel may be running.
SAMEBITS_API void force_instruction_set(std::string_view name);

}  // namespace samebits::cpu
