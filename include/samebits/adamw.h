#pragma once

#include <cstdint>
#include <optional>

#include "samebits/view.h"

namespace samebits {

/// Each is contiguous fp32 with the weight's shape, and is updated in place.
struct AdamWState {
  /// These two are zero before the first step.
  View mean;
  View mean_square;
  /// A weight of 16 bits needs one. Wherever it does not round to the weight, as at the start or
  /// after other weights have been loaded, the weight replaces it.
  std::optional<View> master = std::nullopt;
  /// For AMSGrad. It is zero before the first step.
  std::optional<View> largest_mean_square = std::nullopt;
};

struct AdamWOptions {
  /// Counted from 1.
  std::int64_t step = 1;
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
};

/// One step of AdamW, in place. `weight` and `gradient` are contiguous, and have one shape and
/// type. A value depends on no other, so a tensor may be cut anywhere.
SAMEBITS_API void adamw(const View& weight, const ConstView& gradient, const AdamWState& state,
                        Stream stream, const AdamWOptions& options = {});

}  // namespace samebits
