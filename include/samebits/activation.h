#pragma once

#include "samebits/quantize.h"
#include "samebits/view.h"

/// `x` is bf16, fp16 or fp32, with any strides, and a plain `out` has its type. A quantized `out`
/// gets what `quantize` would make of the plain one.
namespace samebits {

/// out = max(x, 0)^2. `out` may be `x`.
SAMEBITS_API void relu2(const View& out, const ConstView& x, Stream stream);
SAMEBITS_API void relu2(const QuantizedView& out, const ConstView& x, Stream stream);

/// out[..., N] = silu(gate) * up, where x[..., 2 * N] is [gate | up]. silu(gate) is rounded to x's
/// type first.
SAMEBITS_API void silu_mul(const View& out, const ConstView& x, Stream stream);
SAMEBITS_API void silu_mul(const QuantizedView& out, const ConstView& x, Stream stream);
/// The same, where x holds only the gates, and `up` has its shape and type.
SAMEBITS_API void silu_mul(const View& out, const ConstView& x, const ConstView& up, Stream stream);

/// out = x + residual, all of one shape and type: the `total` of `add_rms_norm`, by itself.
SAMEBITS_API void add(const View& out, const ConstView& x, const ConstView& residual,
                      Stream stream);

}  // namespace samebits
