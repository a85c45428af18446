#include "comm/request.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/format.h"

namespace samebits {

std::string_view to_string(Operation operation) {
  constexpr std::string_view kNames[] = {"barrier",           "empty",
                                         "all_reduce",        "reduce_scatter",
                                         "all_gather",        "reduce_scatter_norm",
                                         "linear_all_reduce", "linear_reduce_scatter"};
  return kNames[static_cast<int>(operation)];
}

Request Request::of(Operation operation, DType dtype, const Dims& shape, unsigned options,
                    std::optional<Scheme> scheme) {
  Request request{.operation = operation,
                  .dtype = dtype,
                  .scheme = scheme.value_or(Scheme::kToken),
                  .options = static_cast<std::uint8_t>(options | (scheme ? kQuantizes : 0)),
                  .dimensions = static_cast<std::uint8_t>(shape.size())};
  std::copy_n(shape.begin(), std::min(shape.size(), kShownSizes), request.sizes);
  for (const int value : {static_cast<int>(operation), static_cast<int>(dtype),
                          static_cast<int>(request.scheme), int{request.options}}) {
    request.mix(value);
  }
  for (const std::int64_t size : shape) request.mix(size);
  return request;
}

void Request::mix(std::uint64_t value) {
  std::uint64_t state = (value + 1) * 0x9E3779B97F4A7C15U + digest;
  state = (state ^ state >> 29) * 0xBF58476D1CE4E5B9U;
  digest = static_cast<std::uint32_t>(state >> 32);
}

std::string to_string(const Request& request) {
  std::string text(to_string(request.operation));
  if (request.operation == Operation::kBarrier) return text;
  const int shown = std::min<int>(request.dimensions, Request::kShownSizes);
  const bool has_integers = (request.options & Request::kIntegers) != 0;
  text += formatted(" of {} [{}{}]", has_integers ? "int64" : to_string(request.dtype),
                    fmt::join(request.sizes, request.sizes + shown, ", "),
                    shown < request.dimensions ? ", ..." : "");
  const auto mention = [&](Request::Option option, std::string_view words) {
    if ((request.options & option) != 0) text += formatted(", {}", words);
  };
  mention(Request::kWidens, "summed in fp32");
  mention(Request::kAddsResidual, "with a residual");
  mention(Request::kQuantizes, formatted("as \"{}\"", to_string(request.scheme)));
  mention(Request::kScalesEachRank, "with a scale for each rank");
  mention(Request::kGathers, "gathered");
  return text;
}

}  // namespace samebits
