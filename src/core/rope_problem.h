#pragma once

#include <cstdint>

#include "core/operands.h"
#include "samebits/view.h"

namespace samebits {

// RoPE, alone or between the heads' norms and the write to a cache. The arguments have been
// checked, but on a GPU not the slots' values. There is at least one token and one pair.
struct RopeProblem {
  // A head that is normalized has at most this many values. Its pairs, and those of them that turn,
  // are multiples of kNormPairs.
  static constexpr int kWidestNorm = 256;
  static constexpr int kNormPairs = 4;

  struct Operand {
    Heads<const void> x;
    Heads<void> out;
    std::int64_t heads = 0;
    const void* weight = nullptr;  // of its norm, if it has one
    std::int64_t weight_stride = 0;
    bool turns = true;
    bool is_cached = false;  // out is in pages
  };

  DType dtype = DType::kFloat32;
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t dim = 0;    // of each head; it is even
  std::int64_t pairs = 0;  // that turn: value i with value i + pairs
  Operand q;
  Operand k;
  Operand v;  // with no heads, unless there is a cache
  float eps = 0.0F;
  bool zero_centered = false;
  Indices positions;
  const float* frequencies = nullptr;
  std::int64_t frequency_stride = 0;
  float factor = 1.0F;
  Indices slots;
  std::int64_t page_size = 1;
  std::int64_t pages = 0;

  // Where a token's first head goes, or null if its slot is not in the cache.
  template <class T>
  SAMEBITS_HD T* destination(const Operand& of, std::int64_t row, std::int64_t token) const {
    if (!of.is_cached) return of.out.at<T>(row, token, 0);
    const std::int64_t slot = slots.at(row, token);
    if (slot < 0 || slot >= pages * page_size) return nullptr;
    return of.out.at<T>(0, slot % page_size, 0) + slot / page_size * of.out.page_stride;
  }
};

}  // namespace samebits
