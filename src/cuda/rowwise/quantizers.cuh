// The sinks that quantize.
#pragma once

#include "cuda/rowwise/sinks.cuh"

namespace samebits::gpu {

struct Greater {
  SAMEBITS_DEVICE std::uint32_t operator()(std::uint32_t a, std::uint32_t b) const {
    return greater(a, b);
  }
};

// Of those of a pack's values that are within the row.
template <class T, Access kAccess>
SAMEBITS_DEVICE std::uint32_t largest_magnitude(RowPack<T> pack, const Place<kAccess>& at) {
  if (kAccess != Access::kDense && at.valid < kPackColumns) {
#pragma unroll
    for (int i = 0; i < kPackColumns; i += 2) {
      pack.pairs[i / 2] =
          arith::Pair<T>::of(i < at.valid ? pack[i] : T{}, i + 1 < at.valid ? pack[i + 1] : T{});
    }
  }
  const std::uint32_t largest = largest_magnitude<T>(pack);
  return at.valid > 0 ? largest : 0;
}

// Of all that this thread holds of the producer's span.
template <class Team, class Producer>
SAMEBITS_DEVICE std::uint32_t held_amax(const Team& team, const Producer& producer, int span) {
  std::uint32_t amax = 0;
#pragma unroll
  for (int pack = 0; pack < Team::kPacks; ++pack) {
    const auto at = team.place(span, pack);
    amax = greater(amax, largest_magnitude(producer.pack(at), at));
  }
  return amax;
}

template <class T>
SAMEBITS_DEVICE RowPack<arith::E4M3> encode(const RowPack<T>& pack, float multiplier) {
  return map<arith::E4M3>([=](float value) { return value * multiplier; }, pack);
}

// One scale for all of a row: its own, one that is given, or the tensor's. For the tensor's, either
// one team holds all rows, or a first kernel only measures, and a second takes its result as given.
struct QuantizeRows {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    float& stored = problem.scale<float>(offsets, 0);
    const bool is_given = problem.scheme == Scheme::kStatic;
    float scale = is_given ? stored : 0.0F;
    std::uint32_t amax = 0;
    for (int span = 0; span < team.spans(); ++span) {
      // With a given scale this only starts the last pass, while the scale is on its way.
      producer.seek(team, span, is_given ? Pass::kLast : Pass::kEarlier);
      if (is_given) break;
      amax = greater(amax, held_amax(team, producer, span));
    }
    if (!is_given) {
      amax = team.across_row(amax, 0U, Greater{});
      if (problem.scheme == Scheme::kTensor) amax = team.across_rows(amax, Greater{});
      scale = arith::scale_of<float>(amax);
      if (problem.sink == RowProblem::Sink::kMeasure) {
        if (threadIdx.x == 0 && threadIdx.y == 0)
          atomicMax(reinterpret_cast<unsigned*>(&stored), arith::to_bits(scale));
        return;
      }
      if (team.leads()) stored = scale;
    }
    const float multiplier = arith::multiplier_of(scale);
    team.drain(producer, [&](const auto& at) {
      store(problem.out, offsets.of[RowProblem::kOut], at, encode(producer.pack(at), multiplier));
    });
  }
};

// The amax of the group or block that has this thread's kept pack. Each thread then works out one
// scale, not one for each of its packs.
template <class Team, class Producer>
SAMEBITS_DEVICE std::uint32_t kept_amax(Team& team, const Producer& producer, int span,
                                        Scheme scheme) {
  std::uint32_t packs[Team::kPacks];
#pragma unroll
  for (int pack = 0; pack < Team::kPacks; ++pack) {
    const auto at = team.place(span, pack);
    packs[pack] = largest_magnitude(producer.pack(at), at);
  }
  const std::uint32_t amax = team.across_packs(packs, Greater{}, 1 << group_shift(scheme));
  return scheme == Scheme::kBlock ? team.across_rows(amax, Greater{}) : amax;
}

// Scales that change along the row. For blocks, a thread block's rows are a band.
struct QuantizeGroups {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    const Scheme scheme = problem.scheme;
    for (int span = 0; span < team.spans(); ++span) {
      producer.seek(team, span, Pass::kLast);
      const std::uint32_t amax = kept_amax(team, producer, span, scheme);
      // The group's first columns are with the first of the threads that trade their packs.
      const auto kept = team.place(span, Team::kept_pack());
      const int behind = Team::kept_pack() * kPackColumns;
      const std::int64_t column = kept.column - behind;
      const bool writes = (column & ((1 << group_shift(scheme)) - 1)) == 0 &&
                          column < team.width() && (scheme != Scheme::kBlock || threadIdx.y == 0);
      const float multiplier = with_scale(scheme, [&](auto type) {
        const auto scale = arith::scale_of<decltype(type)>(amax);
        if (writes) problem.scale<decltype(type)>(offsets, column >> group_shift(scheme)) = scale;
        return arith::multiplier_of(scale);
      });
#pragma unroll
      for (int pack = 0; pack < Team::kPacks; ++pack) {
        const auto at = team.place(span, pack);
        const auto data = encode(producer.pack(at), Team::from_keeper(multiplier, pack));
        if (at.valid > 0) store(problem.out, offsets.of[RowProblem::kOut], at, data);
      }
    }
  }
};

struct RoundToMxfp8 {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    using arith::BFloat16;
    for (int span = 0; span < team.spans(); ++span) {
      producer.seek(team, span, Pass::kLast);
      const auto kept =
          arith::scale_of<arith::E8M0>(kept_amax(team, producer, span, Scheme::kMxfp8));
      const float multiplier = arith::multiplier_of(kept);
#pragma unroll
      for (int pack = 0; pack < Team::kPacks; ++pack) {
        const auto at = team.place(span, pack);
        const arith::E8M0 scale{static_cast<std::uint8_t>(Team::from_keeper(int{kept.bits}, pack))};
        const auto wide =
            map<BFloat16>([=](float value) { return arith::dequantize<BFloat16>(value, scale); },
                          encode(producer.pack(at), Team::from_keeper(multiplier, pack)));
        if (at.valid > 0) store_widened(problem, offsets, at, wide);
      }
    }
  }
};

}  // namespace samebits::gpu
