// Sequences that carry a state, as a back end reads them.
#pragma once

#include "core/grouped_problem.h"

namespace samebits {

struct SequenceLayout {
  Groups groups;  // of equal size, if they have no offsets
  Indices slots;
  Indices past;
  int states = 0;

  SAMEBITS_HD int count() const { return groups.count; }
  SAMEBITS_HD int tokens() const { return groups.rows; }

  SAMEBITS_HD int start(int sequence) const {
    return groups.offsets.exists() ? groups.start(sequence) : sequence * (tokens() / count());
  }

  SAMEBITS_HD RowRange range(int sequence) const {
    const int first = start(sequence);
    return {first, greater(start(sequence + 1), first)};
  }

  SAMEBITS_HD bool has(int token) const { return token >= start(0) && token < start(count()); }

  // Of a token that it `has`.
  SAMEBITS_HD int sequence_of(int token) const {
    if (!groups.offsets.exists()) return token / (tokens() / count());
    if (token < count()) {  // as in decode, which is too short for a search's round trips
      const RowRange guess = range(token);
      if (token >= guess.first && token < guess.end) return token;
    }
    int low = 0;
    for (int high = count(); high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (groups.start(middle) <= token ? low : high) = middle;
    }
    return low;
  }

  // Where a sequence's state is kept, or -1.
  SAMEBITS_HD int slot(int sequence) const {
    const std::int64_t found = slots.exists() ? slots.at(sequence) : sequence;
    return found >= 0 && found < states ? static_cast<int>(found) : -1;
  }

  // The state that it starts from, or -1 for zeros.
  SAMEBITS_HD int first_slot(int sequence) const {
    const int own = slot(sequence);
    return past.exists() && past.at(sequence) <= 0 ? -1 : own;
  }
};

// A contiguous and aligned vector for each head of each token. A `run` of heads may share one.
struct Vectors {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int token_stride = 0;
  std::int64_t head_stride = 0;
  int run = 1;

  template <class T>
  SAMEBITS_HD T* at(int token, int head) const {
    return static_cast<T*>(data) + std::int64_t{token} * token_stride + head / run * head_stride;
  }
};

}  // namespace samebits
