#include "ops/sequence_checks.h"

#include <cstdlib>
#include <set>

#include "ops/expert_checks.h"

namespace samebits {
namespace {

// Tokens and sequences are counted in an int, with room for a chunk to overhang.
constexpr std::int64_t kMostTokens = std::int64_t{1} << 30;

// Only the CPU's can be read.
void check_indices(const Checks& check, const SequenceLayout& layout) {
  const Indices& offsets = layout.groups.offsets;
  for (int i = 0; offsets.exists() && i <= layout.count(); ++i) {
    const std::int64_t least = i == 0 ? 0 : offsets.at(i - 1);
    if (offsets.at(i) < least || offsets.at(i) > layout.tokens()) {
      fail(check.op(), "offset {} of the sequences is {}; expected {} to {}, the number of tokens",
           i, offsets.at(i), least, layout.tokens());
    }
  }
  std::set<std::int64_t> taken;
  for (int i = 0; layout.slots.exists() && i < layout.count(); ++i) {
    const std::int64_t slot = layout.slots.at(i);
    if (slot >= layout.states) {
      fail(check.op(), "slots has {}, but there are {} states", slot, layout.states);
    }
    if (slot >= 0 && layout.range(i).size() > 0 && !taken.insert(slot).second) {
      fail(check.op(), "slots has {} twice; give each sequence a state of its own", slot);
    }
  }
}

}  // namespace

SequenceLayout checked_sequences(const Checks& check, const Sequences& sequences,
                                 std::int64_t tokens, const std::optional<ConstView>& state) {
  SequenceLayout layout;
  std::int64_t count = sequences.count;
  if (const auto& offsets = sequences.offsets) {
    check_rank(check, "the sequences' offsets", offsets->shape, 1, "[sequences + 1]");
    layout.groups.offsets = check.indices("the sequences' offsets", *offsets, offsets->shape);
    count = offsets->shape[0] - 1;
  } else if (count > 0 && tokens % count != 0) {
    fail(check.op(), "{} tokens do not make {} sequences of one length", tokens, count);
  }
  if (count < (tokens > 0 ? 1 : 0) || count > kMostTokens || tokens > kMostTokens) {
    fail(check.op(), "there are {} sequences and {} tokens; expected 1 to {} of each", count,
         tokens, kMostTokens);
  }
  const std::int64_t states = state && state->rank() > 0 ? state->shape[0] : count;
  if (sequences.slots ? !state : states != count) {
    fail(check.op(), "there are {} states for {} sequences; expected one each, or a pool and slots",
         state ? states : 0, count);
  }
  if (sequences.slots) layout.slots = check.indices("slots", *sequences.slots, {count});
  if (sequences.past) layout.past = check.indices("past", *sequences.past, {count});
  layout.groups.count = static_cast<int>(count);
  layout.groups.rows = static_cast<int>(tokens);
  layout.states = static_cast<int>(lesser(states, kMostTokens));
  if (check.device() == Device::cpu()) check_indices(check, layout);
  return layout;
}

void refuse_pool(const Checks& check, const Sequences& sequences) {
  if (!sequences.slots && !sequences.past) return;
  fail(check.op(), "states in a pool have no gradient; leave out slots and past");
}

void check_vectors(const Checks& check, std::string_view name, const ConstView& view, int dim) {
  if (view.shape[dim] % 8 != 0 || view.shape[dim] == 0) {
    fail(check.op(), "{} has vectors of {}; expected a positive multiple of 8", name,
         view.shape[dim]);
  }
  bool fits = view.strides[dim] == 1 && is_aligned(view.data, 16);
  for (int other = -view.rank(); other < 0; ++other) {
    const bool matters = other != dim && view.shape[other] > 1;
    fits = fits && (!matters || view.strides[other] * size_of(view.dtype) % 16 == 0);
  }
  if (fits || view.count() == 0) return;
  fail(check.op(), "{} has strides {}; expected contiguous vectors, each aligned to 16 bytes", name,
       to_string(view.strides));
}

Vectors vectors_of(const ConstView& view) {
  return {const_cast<void*>(view.data), view.dtype, static_cast<int>(view.strides[0]),
          view.rank() > 2 ? view.strides[1] : 0};
}

Vectors input_vectors(const Checks& check, std::string_view name, const ConstView& view,
                      const Dims& shape, DType dtype) {
  check.input(name, view);
  check.shape(name, view, shape);
  check.floating(name, view);
  check.dtype(name, view, dtype);
  check_vectors(check, name, view);
  if (shape[0] > 1 && std::abs(view.strides[0]) > kMostTokens / 4) {
    fail(check.op(), "{} has strides {}; expected the first to be at most {}", name,
         to_string(view.strides), kMostTokens / 4);
  }
  return vectors_of(view);
}

Vectors output_vectors(const Checks& check, std::string_view name, const View& view,
                       const Dims& shape, DType dtype) {
  check.output(name, view, shape);
  return input_vectors(check, name, view, shape, dtype);
}

}  // namespace samebits
