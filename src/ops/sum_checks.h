#pragma once

#include "core/training_step.h"
#include "ops/checks.h"

namespace samebits {

// Those of `add_rows`, for sums that are [targets, N].
RowTerms checked_row_terms(const Checks& check, const ExactSums& sums, const ConstView& terms,
                           const RowTermOptions& options);

}  // namespace samebits
