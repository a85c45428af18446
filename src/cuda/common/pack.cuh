#pragma once

#include <cstdint>

#include "arith/pairs.cuh"
#include "core/integer.h"

namespace samebits::gpu {

// kCount neighbouring values in registers. They move in the widest accesses where the address and
// the stride allow, and one by one where not, so alignment changes the speed and nothing else.
template <class T, int kCount = 16 / sizeof(T)>
struct Pack {
  static constexpr int kSize = kCount;
  static constexpr int kAlignment = lesser<int>(16, kCount * sizeof(T));
  using Widest = std::conditional_t<kAlignment == 16, uint4,
                                    std::conditional_t<kAlignment == 8, uint2, std::uint32_t>>;

  alignas(kAlignment) arith::Pair<T> pairs[kCount / 2];

  SAMEBITS_DEVICE T operator[](int i) const {
    return i % 2 == 0 ? pairs[i / 2].low() : pairs[i / 2].high();
  }

  // Reads the first `valid` values, which may be any number, and makes the others zero.
  SAMEBITS_DEVICE static Pack load(const T* from, std::int64_t stride, int valid) {
    if (is_whole(from, stride, valid)) return load_aligned(from);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      pack.pairs[i / 2] = arith::Pair<T>::of(i < valid ? from[i * stride] : T{},
                                             i + 1 < valid ? from[(i + 1) * stride] : T{});
    }
    return pack;
  }

  SAMEBITS_DEVICE void store(T* to, std::int64_t stride, int valid) const {
    if (is_whole(to, stride, valid)) return store_aligned(to);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < valid) to[i * stride] = (*this)[i];
    }
  }

  template <class Word = Widest>
  SAMEBITS_DEVICE static Pack load_aligned(const void* from) {
    Words<Word> words;
#pragma unroll
    for (int i = 0; i < sizeof(Pack) / sizeof(Word); ++i)
      words.of[i] = static_cast<const Word*>(from)[i];
    return arith::reinterpret<Pack>(words);
  }

  SAMEBITS_DEVICE void store_aligned(void* to) const {
    const auto words = arith::reinterpret<Words<Widest>>(*this);
#pragma unroll
    for (int i = 0; i < sizeof(Pack) / sizeof(Widest); ++i)
      static_cast<Widest*>(to)[i] = words.of[i];
  }

  // Has the compiler work from these registers again, not keep what it has already made of them.
  SAMEBITS_DEVICE void forget_origin() {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) asm volatile("" : "+r"(pairs[i].bits));
    }
  }

  SAMEBITS_DEVICE friend Pack operator+(Pack a, const Pack& b) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) a.pairs[i] = arith::add_pairs(a.pairs[i], b.pairs[i]);
    return a;
  }

  SAMEBITS_DEVICE friend Pack operator*(Pack a, const Pack& b) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) a.pairs[i] = arith::multiply_pairs(a.pairs[i], b.pairs[i]);
    return a;
  }

 private:
  template <class Word>
  struct Words {
    Word of[kCount * sizeof(T) / sizeof(Word)];
  };

  SAMEBITS_DEVICE static bool is_whole(const T* at, std::int64_t stride, int valid) {
    return valid >= kCount && stride == 1 && is_aligned(at, kAlignment);
  }
};

}  // namespace samebits::gpu
