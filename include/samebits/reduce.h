#pragma once

#include <cstdint>
#include <optional>

#include "samebits/view.h"

/// Both run the tree in fp32 along the last dimension of x[..., N], and round once into out[...].
/// Each of the two is bf16, fp16 or fp32, with any strides.
///
/// One row keeps only a few processors busy. To spread a very long one, sum it in fp32 in segments
/// whose length is a power of two, and then reduce those sums: the bits are the same.
namespace samebits {

struct MeanOptions {
  /// What the sum is divided by, if not N: for an `x` that holds the sums of segments.
  std::optional<std::int64_t> count = std::nullopt;
};

SAMEBITS_API void sum(const View& out, const ConstView& x, Stream stream);
SAMEBITS_API void mean(const View& out, const ConstView& x, Stream stream,
                       const MeanOptions& options = {});

}  // namespace samebits
