// The tree over ranks, of one pack from each.
#pragma once

#include "arith/tree.h"
#include "cuda/rowwise/row_pack.cuh"
#include "samebits/group.h"

namespace samebits::gpu {

// To or from fp32, or to the same type.
template <class To, class From, int kCount>
SAMEBITS_DEVICE Pack<To, kCount> convert(const Pack<From, kCount>& pack) {
  if constexpr (std::is_same_v<To, From>) {
    return pack;
  } else {
    return narrow<To>(widen(pack));
  }
}

// A thread's packs of each rank's piece, in bytes. Those from `end` on are zero.
template <class Sources = const std::byte* const*>
struct RankPacks {
  Sources sources;
  int ranks;
  int offset;
  int step;
  int end;

  // The subtrees of kRanks ranks from `first` on, for kCount packs. All loads are in flight at
  // once.
  template <class Sum, class T, int kRanks, int kCount>
  SAMEBITS_DEVICE void sum(Pack<Sum, Pack<T>::kSize> (&sums)[kCount], int first, int pack) const {
    using Sums = Pack<Sum, Pack<T>::kSize>;
    const int start = offset + pack * step;
    uint4 words[kCount][kRanks] = {};
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      const std::byte* from = sources[first + rank] + start;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + rank < ranks && start + i * step < end) {
          words[i][rank] = __ldcs(reinterpret_cast<const uint4*>(from + i * step));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Sums parts[kRanks];
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        parts[rank] = convert<Sum>(arith::reinterpret<Pack<T>>(words[i][rank]));
      }
      sums[i] =
          arith::tree(parts, ranks - first, [](const Sums& a, const Sums& b) { return a + b; });
    }
  }

  // The whole tree of one pack.
  template <class Sum, class T>
  SAMEBITS_DEVICE Pack<T> tree(int pack) const {
    static_assert(kMaxWorldSize <= 16);
    Pack<Sum, Pack<T>::kSize> total{}, eight[1];
#pragma unroll 1
    for (int first = 0; first < ranks; first += 8) {
      sum<Sum, T, 8>(eight, first, pack);
      total = first == 0 ? eight[0] : total + eight[0];
    }
    return convert<T>(total);
  }
};

inline constexpr int kSummedPacks = 4;

// A link's latency is hidden by loads in flight, of which there are 16 in the usual cases.
template <class T, class Sources = const std::byte* const*>
SAMEBITS_DEVICE void sum_of_ranks(Pack<T> (&sums)[kSummedPacks], const RankPacks<Sources>& packs,
                                  bool widens) {
  widens = widens && sizeof(T) == 2;
  if (packs.ranks <= 4 && !widens) return packs.template sum<T, T, 4>(sums, 0, 0);
  // The results shift down, so that this code is there once and they still stay in registers.
#pragma unroll
  for (Pack<T>& sum : sums) sum = {};
#pragma unroll 1
  for (int pack = 0; pack < kSummedPacks;) {
    const auto push = [&](const Pack<T>& sum) {
#pragma unroll
      for (int i = 1; i < kSummedPacks; ++i) sums[i - 1] = sums[i];
      sums[kSummedPacks - 1] = sum;
      ++pack;
    };
    if (packs.ranks <= 8 && !widens) {
      Pack<T> two[2];
      packs.template sum<T, T, 8>(two, 0, pack);
      push(two[0]);
      push(two[1]);
    } else {
      push(widens ? packs.template tree<float, T>(pack) : packs.template tree<T, T>(pack));
    }
  }
}

}  // namespace samebits::gpu
