#pragma once

#include "samebits/indices.h"
#include "samebits/view.h"

namespace samebits {

struct RopeOptions {
  /// What the cosines and sines are multiplied by, as YaRN does. Rounded to fp32.
  double factor = 1;
};

/// Rotary position embedding of queries and keys, [batch, tokens, heads, dim], in one kernel.
/// Values i and i + dim / 2 of a head turn by position * frequencies[i] radians.
///
/// q and k are of one type, bf16, fp16 or fp32, with any strides, and may differ in their heads.
/// `positions` is [batch, tokens], and `frequencies` is [dim / 2] in fp32. Each output has its
/// input's shape, and must not overlap an input.
SAMEBITS_API void rope(const View& q_out, const View& k_out, const ConstView& q, const ConstView& k,
                       const IndexView& positions, const ConstView& frequencies, Stream stream,
                       const RopeOptions& options = {});

}  // namespace samebits
