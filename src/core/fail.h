#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

#include "samebits/error.h"

namespace samebits {

// Throws "op: message".
template <class... Args>
[[noreturn]] void fail(std::string_view op, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format("{}: {}", op, fmt::format(message, std::forward<Args>(args)...)));
}

}  // namespace samebits
