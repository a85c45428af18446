// A sink writes what a producer makes.
#pragma once

#include "cuda/rowwise/producers.cuh"

namespace samebits::gpu {

template <class T>
SAMEBITS_DEVICE void store(const RowOperand<void>& operand, std::int64_t offset, const Place& at,
                           const Values<float>& values) {
  T* row = static_cast<T*>(operand.data) + offset;
  narrow<T>(values).store(row + at.column * operand.stride, operand.stride, at.valid);
}

struct Store {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    team.for_each(producer, [&](const Place& at, const Values<float>& values) {
      store<typename Producer::Out>(problem.out, offsets.of[RowProblem::kOut], at, values);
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
    if (team.leads()) problem.scale[offsets.of[RowProblem::kScale]] = scale;
    const float multiplier = arith::fp8_multiplier(scale);
    team.for_each(producer, [&](const Place& at, Values<float> values) {
#pragma unroll
      for (float& value : values.of) value *= multiplier;
      store<arith::E4M3>(problem.out, offsets.of[RowProblem::kOut], at, values);
    });
  }
};

}  // namespace samebits::gpu
