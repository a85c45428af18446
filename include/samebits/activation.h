#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "samebits/quantize.h"
#include "samebits/view.h"

/// `x` is bf16, fp16 or fp32, with any strides, and a plain `out` has its type. A quantized `out`
/// gets what `quantize` would make of the plain one.
namespace samebits {

enum class Activation : std::uint8_t { kRelu2, kSiluMul, kGeluTanhMul, kSigmoidMul };

struct ActivationInfo {
  Activation activation;
  std::string_view name;
  /// If so, x[..., 2 * N] is [gate | up], and out[..., N] = f(gate) * up, with f(gate) rounded to
  /// x's type first. If not, out = f(x), and `out` may be `x`.
  bool is_gated;
};

/// In the order of their values. Later releases add to the end.
inline constexpr std::array kActivations{
    ActivationInfo{Activation::kRelu2, "relu2", false},
    ActivationInfo{Activation::kSiluMul, "silu_mul", true},
    ActivationInfo{Activation::kGeluTanhMul, "gelu_tanh_mul", true},
    ActivationInfo{Activation::kSigmoidMul, "sigmoid_mul", true},
};

/// Applies any of them.
SAMEBITS_API void activate(Activation activation, const View& out, const ConstView& x,
                           Stream stream);
SAMEBITS_API void activate(Activation activation, const QuantizedView& out, const ConstView& x,
                           Stream stream);
/// Applies a gated one, where x holds only the gates, and `up` has its shape and type.
SAMEBITS_API void activate(Activation activation, const View& out, const ConstView& x,
                           const ConstView& up, Stream stream);

/// out = max(x, 0)^2. `out` may be `x`.
SAMEBITS_API void relu2(const View& out, const ConstView& x, Stream stream);
SAMEBITS_API void relu2(const QuantizedView& out, const ConstView& x, Stream stream);

/// out[..., N] = silu(gate) * up, where x[..., 2 * N] is [gate | up]. silu(gate) is rounded to x's
/// type first.
SAMEBITS_API void silu_mul(const View& out, const ConstView& x, Stream stream);
SAMEBITS_API void silu_mul(const QuantizedView& out, const ConstView& x, Stream stream);
/// The same, where x holds only the gates, and `up` has its shape and type.
SAMEBITS_API void silu_mul(const View& out, const ConstView& x, const ConstView& up, Stream stream);

/// out = cap * tanh(x / cap), as Gemma 2 bounds its logits. `out` may be `x`.
SAMEBITS_API void softcap(const View& out, const ConstView& x, double cap, Stream stream);

/// out = x + residual, all of one shape and type: the `total` of `add_rms_norm`, by itself.
SAMEBITS_API void add(const View& out, const ConstView& x, const ConstView& residual,
                      Stream stream);

}  // namespace samebits
