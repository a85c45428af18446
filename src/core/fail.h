#pragma once

#include <string_view>
#include <utility>

#include "core/format.h"
#include "samebits/error.h"

namespace samebits {

// Throws "op: message".
template <class... Args>
[[noreturn]] void fail(ErrorCode code, std::string_view op, fmt::format_string<Args...> message,
                       Args&&... args) {
  throw Error(code, formatted("{}: {}", op, formatted(message, std::forward<Args>(args)...)));
}

template <class... Args>
[[noreturn]] void fail(std::string_view op, fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorCode::kOther, op, message, std::forward<Args>(args)...);
}

}  // namespace samebits
