// What `samebits check` tries, and what it says of each law.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "samebits/device.h"

namespace samebits::cli {

// Gives `say` a line for each law as soon as that has been tried, and then one for anything that
// had to be left out. Throws at the end if a law does not hold.
void check_laws(const std::vector<Device>& devices,
                const std::function<void(std::string_view)>& say);

}  // namespace samebits::cli
