// The tree: neighbours are added level by level, and an odd last part moves up. Any aligned run of
// 2^i parts is a subtree, which is what lets threads, blocks and ranks each sum their own.
#pragma once

#include <cstdint>

#include "arith/portable.h"

namespace samebits::arith {

// The tree of parts[0, count), in place. With a constant kCapacity it unrolls into registers.
template <int kCapacity, class T, class Add>
SAMEBITS_HD T tree(T (&parts)[kCapacity], int count, Add add) {
  SAMEBITS_UNROLL
  for (int distance = 1; distance < kCapacity; distance *= 2) {
    SAMEBITS_UNROLL
    for (int i = 0; i + distance < kCapacity; i += 2 * distance) {
      if (i + distance < count) parts[i] = add(parts[i], parts[i + distance]);
    }
  }
  return parts[0];
}

SAMEBITS_HD int count_ones(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// The tree over parts that arrive in order keeps a stack of finished subtrees, one for each set bit
// of the number of parts seen. Part `index` absorbs the stack's entries from `pending - 1` down to
// `slot`, and is then kept at `slot`. The last part absorbs them all and is the sum.
struct TreeStep {
  int pending;
  int slot;

  SAMEBITS_HD TreeStep(std::int64_t index, std::int64_t count)
      : pending(count_ones(index)), slot(index + 1 == count ? 0 : count_ones(index + 1) - 1) {}
};

// The tree over `count` parts, at most 2^kLevels, pushed in order.
template <class T, int kLevels>
class TreeSum {
 public:
  SAMEBITS_HD explicit TreeSum(std::int64_t count) : count_(count) {}

  // Returns the sum, once `part` is the last.
  template <class Add>
  SAMEBITS_HD T push(T part, Add add) {
    const TreeStep step(index_++, count_);
    for (int level = step.pending - 1; level >= step.slot; --level) part = add(stack_[level], part);
    if (index_ < count_) stack_[step.slot] = part;
    return part;
  }

 private:
  T stack_[kLevels];
  std::int64_t count_;
  std::int64_t index_ = 0;
};

struct Plus {
  SAMEBITS_HD float operator()(float a, float b) const { return a + b; }
};

}  // namespace samebits::arith
