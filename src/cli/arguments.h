// Flags' values, read strictly. CLI11's own conversions take "010" for 8 and wrap "-1" around.
#pragma once

#include <cstdint>
#include <string_view>

#include "samebits/view.h"

namespace samebits::cli {

std::uint64_t parse_integer(std::string_view flag, std::string_view text, std::uint64_t least,
                            std::uint64_t most);
// Finite and at least 0.
float parse_non_negative(std::string_view flag, std::string_view text);
// bf16 or fp16.
DType parse_dtype(std::string_view text);
// Those, or fp32.
DType parse_any_float(std::string_view text);
// "cpu", "cuda" or "cuda:N".
Device parse_device(std::string_view text);

}  // namespace samebits::cli
