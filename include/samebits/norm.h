#pragma once

#include <optional>

#include "samebits/view.h"

namespace samebits {

struct NormOptions {
  /// [N], in bf16, fp16 or fp32 whatever the input's type.
  std::optional<ConstView> weight = std::nullopt;
  float eps = 1e-6F;
};

/// out = x / sqrt(mean(x^2) + eps) over the last dimension, rounded to x's type, times the weight.
///
/// `x` is bf16, fp16 or fp32, with any strides. `out` has its shape and type, and may be `x`.
SAMEBITS_API void rms_norm(const View& out, const ConstView& x, Stream stream,
                           const NormOptions& options = {});

}  // namespace samebits
