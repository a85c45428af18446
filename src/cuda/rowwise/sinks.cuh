// A sink writes what a producer makes.
#pragma once

#include "cuda/rowwise/producers.cuh"

namespace samebits::gpu {

// In the producer's type, or in fp32 if kMayWiden and the output is.
template <bool kMayWiden = false>
struct Store {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    team.for_each(producer, [&](const auto& at, const Values<float>& values) {
      const std::int64_t row = offsets.of[RowProblem::kOut];
      if (kMayWiden && problem.out.dtype == DType::kFloat32) {
        store(problem.out, row, at, narrow<float>(values));
      } else {
        store(problem.out, row, at, narrow<typename Producer::Out>(values));
      }
    });
  }
};

struct QuantizeToken {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    const float scale = arith::fp8_scale(team.reduce(
        producer, 0U, [](float value) { return arith::magnitude_bits(value); },
        [](std::uint32_t a, std::uint32_t b) { return greater(a, b); }));
    if (team.leads())
      static_cast<float*>(problem.per_row.data)[offsets.of[RowProblem::kPerRow]] = scale;
    const float multiplier = arith::fp8_multiplier(scale);
    team.for_each(producer, [&](const auto& at, Values<float> values) {
#pragma unroll
      for (float& value : values.of) value *= multiplier;
      store(problem.out, offsets.of[RowProblem::kOut], at, narrow<arith::E4M3>(values));
    });
  }
};

struct Mean {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    const float tree = team.reduce(producer, 0.0F, [](float x) { return x; }, arith::Plus{});
    if (!team.leads()) return;
    store_float(problem.per_row.data, problem.per_row.dtype, offsets.of[RowProblem::kPerRow],
                arith::row_mean(tree, problem.count));
  }
};

}  // namespace samebits::gpu
