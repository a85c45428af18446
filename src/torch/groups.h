#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "samebits/group.h"

namespace samebits::binding {

// The group that Python knows by this number. Throws if it has been closed.
std::shared_ptr<Group> find_group(std::string_view op, std::int64_t number);

}  // namespace samebits::binding
