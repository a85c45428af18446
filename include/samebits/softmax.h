#pragma once

#include "samebits/view.h"

/// Both work along the last dimension; transpose the views for another. `x` is bf16, fp16 or fp32,
/// with any strides. `out` has its shape, is of its type or fp32, and may be `x`.
namespace samebits {

/// e * (1 / sum(e)), where e = exp(x - max(x)).
SAMEBITS_API void softmax(const View& out, const ConstView& x, Stream stream);

/// (x - max(x)) - log(sum(e)).
SAMEBITS_API void log_softmax(const View& out, const ConstView& x, Stream stream);

}  // namespace samebits
