// Text that came from a user or a file, made safe to show.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace samebits::cli {

// With control characters and bytes that are not UTF-8 written as \xNN, so that a terminal shows
// them and does not obey them.
std::string printable(std::string_view text);

// In quotes, and shortened if it is too long to read.
std::string in_quotes(std::string_view text);

// Up to three of `names` that are most like `wanted`, best first.
std::vector<std::string> nearest_names(std::string_view wanted,
                                       const std::vector<std::string>& names);

// The double with the digits of `value`: 1e-6, not 9.999999974752427e-7.
double as_typed(float value);

// "1.5 GiB".
std::string readable_bytes(double bytes);

}  // namespace samebits::cli
