#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits {

enum class Operation : std::uint8_t {
  kBarrier,
  kEmpty,
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kReduceScatterNorm,
  kLinearAllReduce,
  kLinearReduceScatter,
};

std::string_view to_string(Operation operation);

// What a rank was asked to do. Ranks compare the digest and the serial; the rest is for the error.
struct alignas(16) Request {
  static constexpr int kShownSizes = 4;
  enum Option : std::uint8_t {
    kWidens = 1,
    kAddsResidual = 2,
    kQuantizes = 4,
    kGathers = 8,
    kScalesEachRank = 16,
    kIntegers = 32,  // of 64 bits, whatever the dtype
  };

  static Request of(Operation operation, DType dtype, const Dims& shape, unsigned options = 0,
                    std::optional<Scheme> scheme = std::nullopt);

  // Makes the digest depend on something that the error does not show.
  void mix(std::uint64_t value);

  std::uint32_t digest = 0;
  // Counts the calls that were captured in graphs, and is 0 for any other. Graphs that are alike
  // but replay in another order on another rank differ in nothing else.
  std::uint16_t serial = 0;
  Operation operation = Operation::kBarrier;
  DType dtype = DType::kFloat32;
  Scheme scheme = Scheme::kToken;
  std::uint8_t options = 0;
  std::uint8_t dimensions = 0;
  std::int64_t sizes[kShownSizes] = {};
};

// "all_reduce of bf16 [4, 8], summed in fp32".
std::string to_string(const Request& request);

}  // namespace samebits
