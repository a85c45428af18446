// What the operations that carry a state along sequences check alike.
#pragma once

#include <optional>
#include <string_view>

#include "core/sequences.h"
#include "ops/checks.h"
#include "samebits/linear_attention.h"

namespace samebits {

// `state` is any of the call's states, if it has one.
SequenceLayout checked_sequences(const Checks& check, const Sequences& sequences,
                                 std::int64_t tokens, const std::optional<ConstView>& state);

// For a backward pass.
void refuse_pool(const Checks& check, const Sequences& sequences);

// That the vectors along dimension `dim` are contiguous and aligned.
void check_vectors(const Checks& check, std::string_view name, const ConstView& view, int dim = -1);

// Of a well-formed [tokens, size] or [tokens, heads, size] that has this shape and type.
Vectors input_vectors(const Checks& check, std::string_view name, const ConstView& view,
                      const Dims& shape, DType dtype);
Vectors output_vectors(const Checks& check, std::string_view name, const View& view,
                       const Dims& shape, DType dtype);
Vectors vectors_of(const ConstView& view);

}  // namespace samebits
