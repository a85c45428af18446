#include "cli/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <numeric>

#include "core/format.h"

namespace samebits::cli {
namespace {

constexpr std::size_t kLongestName = 200;

// The length of the printable character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const std::size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<char32_t, 3> kLeast = {0xA0, 0x800, 0x10000};  // past the C1 controls
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code >= kLeast[length - 2] && code <= 0x10FFFF && !is_surrogate && !reorders ? length : 0;
}

// The fewest edits that turn `wanted` into some part of `name`, ignoring case.
std::size_t distance_within(std::string_view wanted, std::string_view name) {
  const auto fold = [](char c) { return std::tolower(static_cast<unsigned char>(c)); };
  std::vector<std::size_t> edits(wanted.size() + 1);
  std::iota(edits.begin(), edits.end(), 0);
  std::size_t least = edits.back();
  for (const char c : name) {
    std::size_t diagonal = 0;
    for (std::size_t i = 1; i < edits.size(); ++i) {
      const std::size_t replaced = diagonal + (fold(wanted[i - 1]) == fold(c) ? 0 : 1);
      diagonal = edits[i];
      edits[i] = std::min({replaced, edits[i] + 1, edits[i - 1] + 1});
    }
    least = std::min(least, edits.back());
  }
  return least;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    shown += length > 0 ? std::string(text.substr(0, length))
                        : formatted("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

std::string in_quotes(std::string_view text) {
  return formatted("\"{}{}\"", text.substr(0, kLongestName),
                   text.size() > kLongestName ? "..." : "");
}

std::vector<std::string> nearest_names(std::string_view wanted,
                                       const std::vector<std::string>& names) {
  std::vector<std::tuple<std::size_t, std::size_t, std::string_view>> ranked;
  ranked.reserve(names.size());
  for (const std::string_view name : names) {
    ranked.emplace_back(
        distance_within(wanted.substr(0, kLongestName), name.substr(0, kLongestName)), name.size(),
        name);
  }
  std::ranges::sort(ranked);
  std::vector<std::string> nearest;
  for (const auto& [distance, length, name] : ranked) {
    if (nearest.size() < 3) nearest.emplace_back(name);
  }
  return nearest;
}

double as_typed(float value) { return std::strtod(formatted("{}", value).c_str(), nullptr); }

std::string readable_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return formatted("{:.4g} {}", bytes, kUnits[unit]);
}

}  // namespace samebits::cli
