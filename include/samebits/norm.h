#pragma once

#include <optional>

#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits {

struct NormOptions {
  /// [N], in bf16, fp16 or fp32 whatever the input's type.
  std::optional<ConstView> weight = std::nullopt;
  /// Rounded to fp32.
  double eps = 1e-6;
  /// Multiplies by 1 + weight, and rounds only after that, as Gemma does.
  bool zero_centered = false;
};

/// out = x / sqrt(mean(x^2) + eps) over the last dimension, rounded to x's type, times the weight.
///
/// `x` is bf16, fp16 or fp32, with any strides. `out` has its shape and type, and may be `x`.
SAMEBITS_API void rms_norm(const View& out, const ConstView& x, Stream stream,
                           const NormOptions& options = {});

/// total = x + residual, and out = rms_norm(total), in one pass. All four have one shape and type,
/// and each output may be one of the inputs.
SAMEBITS_API void add_rms_norm(const View& out, const View& total, const ConstView& x,
                               const ConstView& residual, Stream stream,
                               const NormOptions& options = {});

/// These give what `quantize` would make of the plain `out`.
SAMEBITS_API void rms_norm(const QuantizedView& out, const ConstView& x, Stream stream,
                           const NormOptions& options = {});
SAMEBITS_API void add_rms_norm(const QuantizedView& out, const View& total, const ConstView& x,
                               const ConstView& residual, Stream stream,
                               const NormOptions& options = {});

struct LayerNormOptions {
  /// [N] each, of one type: bf16, fp16 or fp32, whatever the input's is.
  std::optional<ConstView> weight = std::nullopt;
  std::optional<ConstView> bias = std::nullopt;
  /// Rounded to fp32.
  double eps = 1e-5;
  /// Multiplies by 1 + weight, as Nemotron does.
  bool zero_centered = false;
};

/// out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, rounded once. The tensors are as
/// for `rms_norm` and `add_rms_norm`.
SAMEBITS_API void layer_norm(const View& out, const ConstView& x, Stream stream,
                             const LayerNormOptions& options = {});
SAMEBITS_API void layer_norm(const QuantizedView& out, const ConstView& x, Stream stream,
                             const LayerNormOptions& options = {});
SAMEBITS_API void add_layer_norm(const View& out, const View& total, const ConstView& x,
                                 const ConstView& residual, Stream stream,
                                 const LayerNormOptions& options = {});
SAMEBITS_API void add_layer_norm(const QuantizedView& out, const View& total, const ConstView& x,
                                 const ConstView& residual, Stream stream,
                                 const LayerNormOptions& options = {});

}  // namespace samebits
