#pragma once

#include <fmt/format.h>

#include <string>

namespace samebits {

std::string format_arguments(fmt::string_view text, fmt::format_args arguments);

// fmt::format, which would otherwise be compiled anew, for seconds, in each file that calls it.
template <class... Args>
std::string formatted(fmt::format_string<Args...> text, Args&&... args) {
  return format_arguments(text, fmt::make_format_args(args...));
}

}  // namespace samebits
