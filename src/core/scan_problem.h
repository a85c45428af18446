// One of the scans of arith/delta_rule.h, over every head of every sequence.
#pragma once

#include <array>

#include "arith/delta_rule.h"
#include "core/sequences.h"

namespace samebits {

// A matrix for each head of each slot. One of the last two strides is 1.
struct States {
  float* data = nullptr;
  std::int64_t slot_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t inner_stride = 0;
  std::int64_t outer_stride = 0;

  // Or null.
  SAMEBITS_HD float* at(int slot, int head) const {
    return data == nullptr || slot < 0 ? nullptr : data + slot * slot_stride + head * head_stride;
  }

  States transposed() const { return {data, slot_stride, head_stride, outer_stride, inner_stride}; }
};

// The backward pass keeps the state and its gradient this many tokens apart; see DecayGradients.
inline constexpr int kAnchorTokens = 256;

// Anchors are counted from a sequence's start, which has none. So no two share a slot.
SAMEBITS_HD int anchor_slot(RowRange sequence, int token) {
  const bool has_one = token > sequence.first && (token - sequence.first) % kAnchorTokens == 0;
  return has_one ? token / kAnchorTokens - 1 : -1;
}

template <class Kind>
struct ScanOperands {
  std::array<Vectors, Kind::kInners> inners;
  std::array<Vectors, Kind::kOuters> outers;
  std::array<Vectors, Kind::kResults> results;
  // In the scan's own direction.
  States initial;
  States final = {};
  // Each gets what the scan holds between the anchor's token and the one before it.
  States anchors = {};
};

template <class Kind>
struct ScanProblem : ScanOperands<Kind> {
  SequenceLayout sequences;
  int heads = 0;
  int inner_size = 0;
  int outer_size = 0;
  const arith::DeltaFactors* factors = nullptr;  // [tokens, heads]

  SAMEBITS_HD const arith::DeltaFactors& factors_of(int token, int head) const {
    return factors[token * heads + head];
  }

  SAMEBITS_HD bool has_work(RowRange range) const {
    return range.size() > 0 ||
           (this->final.data != nullptr && this->final.data != this->initial.data);
  }
};

// Two that do not depend on each other, and have one size.
template <class First, class Second>
struct ScanPair {
  ScanProblem<First> first;
  ScanProblem<Second> second;
};

}  // namespace samebits
