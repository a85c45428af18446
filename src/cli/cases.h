// The seeded operations whose digests `samebits check` has stored.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/tensor.h"

namespace samebits::cli {

// Its inputs are a[m, k], of about 2^exponent; b[n, k], a weight, a residual or keys and values;
// and a vector that is a bias, a norm's weight or frequencies. `op` may go on with schemes, as in
// "relu2/group" for its result or "linear/group/block" for its operands. A norm with "_1p" after
// its name has a zero-centered weight. Attention may go on with "/window", or with "/cap" for a
// window, a cap and sinks.
struct Case {
  std::string_view op;
  DType dtype;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t shards;
  int exponent;
  std::string_view digest;

  std::string name() const;
  // Whether it is several steps in one kernel.
  bool is_fused() const;
  // Whether a result depends on several rows, as a shared scale or a weight's gradient does.
  bool mixes_rows() const;
  // Whether it is a product of FP8 other than MXFP8, which not every GPU has.
  bool is_fp8_product() const;
};

std::span<const Case> stored_cases();

struct Evaluation {
  std::optional<Device> device;  // or none, for the scalar arithmetic
  // Only these of the case's rows, and from an address that is not aligned.
  std::optional<std::int64_t> first_row = std::nullopt;
  std::int64_t rows = 0;
  // A kernel for each step: the add, the operation, the quantizer.
  bool unfused = false;
};

// The operation's results, on the CPU. The first dimension of each is the rows.
std::vector<Tensor> evaluate(const Case& c, const Evaluation& how);

}  // namespace samebits::cli
