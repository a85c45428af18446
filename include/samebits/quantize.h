#pragma once

#include <cstdint>

#include "samebits/view.h"

namespace samebits {

/// Which values share a scale.
enum class Scheme : std::uint8_t {
  kToken,  ///< A row. The scales are fp32 [..., 1], each max(amax / 448, 1e-8).
};

/// e4m3 values, and the scales that multiply them.
struct QuantizedView {
  View data;
  View scale;
  Scheme scheme = Scheme::kToken;
};

/// Quantizes bf16, fp16 or fp32 `x`. A NaN or infinity spoils only the values that share its scale.
SAMEBITS_API void quantize(const QuantizedView& out, const ConstView& x, Stream stream);

}  // namespace samebits
