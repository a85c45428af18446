#include "cli/arguments.h"

#include <charconv>
#include <cmath>
#include <optional>

#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

template <class T>
std::optional<T> parse(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc{} && end == text.end() ? std::optional(value) : std::nullopt;
}

std::optional<DType> half_type(std::string_view text) {
  if (text == "bf16" || text == "bfloat16") return DType::kBFloat16;
  if (text == "fp16" || text == "float16") return DType::kFloat16;
  return std::nullopt;
}

[[noreturn]] void refuse(std::string_view flag, std::string_view text, std::string_view wanted) {
  throw Error(formatted("{} is {}; expected {}", flag, in_quotes(text), wanted));
}

}  // namespace

std::uint64_t parse_integer(std::string_view flag, std::string_view text, std::uint64_t least,
                            std::uint64_t most) {
  const auto value = parse<std::uint64_t>(text);
  if (!value || *value < least || *value > most) {
    refuse(flag, text, formatted("a whole number from {} to {}", least, most));
  }
  return *value;
}

float parse_non_negative(std::string_view flag, std::string_view text) {
  // Through double, as a Python float reaches fp32.
  const auto value = static_cast<float>(parse<double>(text).value_or(NAN));
  if (!std::isfinite(value) || value < 0) refuse(flag, text, "a finite number of at least 0");
  return value;
}

DType parse_dtype(std::string_view text) {
  if (const auto dtype = half_type(text)) return *dtype;
  refuse("--dtype", text, "bf16 or fp16");
}

DType parse_any_float(std::string_view text) {
  if (const auto dtype = half_type(text)) return *dtype;
  if (text == "fp32" || text == "float32") return DType::kFloat32;
  refuse("--dtype", text, "fp16, bf16 or fp32");
}

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  if (text.starts_with(kPrefix)) {
    if (const auto index = parse<int>(text.substr(kPrefix.size()))) return Device::cuda(*index);
  }
  refuse("--device", text, "cpu, cuda or cuda:N");
}

}  // namespace samebits::cli
