#pragma once

#include <string_view>

#include "core/training_step.h"
#include "ops/checks.h"

namespace samebits {

// Well-formed sums of this shape on the device.
FixedSums checked_sums(const Checks& check, const ExactSums& sums, const Dims& shape);

// Those of `add_rows`, for sums that are [targets, N].
RowTerms checked_row_terms(const Checks& check, const ExactSums& sums, const ConstView& terms,
                           const RowTermOptions& options);

}  // namespace samebits
