// The layer that `samebits run` computes, and its inputs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "samebits/tensor.h"

namespace samebits::cli {

// The defaults are the job that runs when no flag is given.
struct Layer {
  std::int64_t m = 256;
  std::int64_t n = 1024;
  std::int64_t k = 2048;
  std::int64_t shards = 8;
  DType dtype = DType::kBFloat16;
  float eps = 1e-6F;
  std::uint64_t seed = 0;
  bool fp8_out = true;
  bool all_gather = true;

  DType out_dtype() const { return fp8_out ? DType::kFloat8E4M3 : dtype; }
};

struct Inputs {
  Tensor x;            // [M, K]
  Tensor weight;       // [N, K]
  Tensor norm_weight;  // [N]

  Inputs on(Device device) const;
};

// On the CPU. The weight is `stored`, rounded to the layer's type, or else seeded like the rest.
Inputs make_inputs(const Layer& layer, const std::optional<ConstView>& stored);

// Rows of the layer's result.
struct Output {
  Tensor data;
  Tensor scale;  // [rows, 1], or [rows, 0] without FP8

  Output(const Layer& layer, std::int64_t rows, Device device = Device::cpu());

  // Copies `rows` rows of `other` from its row `from` to this one's row `to`.
  void copy_rows(std::int64_t to, const Output& other, std::int64_t from, std::int64_t rows,
                 Stream stream = {});

  // Of the data followed by the scales. For one on the CPU.
  std::string digest() const;
};

}  // namespace samebits::cli
