// A sink writes what a producer makes. Those that quantize are in quantizers.cuh.
#pragma once

#include "cuda/rowwise/producers.cuh"

namespace samebits::gpu {

struct Store {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    team.drain(producer, [&](const auto& at) {
      store(problem.out, offsets.of[RowProblem::kOut], at, producer.pack(at));
    });
  }
};

// For values that are not rounded yet: to the producer's type, or to fp32 if the output is.
struct RoundAndStore {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    using Out = typename Producer::Out;
    team.drain(producer, [&](const auto& at) {
      const std::int64_t row = offsets.of[RowProblem::kOut];
      const Values<float> values = producer.values(at);
      if (sizeof(Out) == 2 && problem.out.dtype == DType::kFloat32) {
        store(problem.out, row, at, narrow<float>(values));
      } else {
        store(problem.out, row, at, narrow<Out>(values));
      }
    });
  }
};

// `store`, but in the order that WideningChain wants if the problem interleaves. Of each 8 pairs,
// the even ones then come first.
template <class T, Access kAccess>
SAMEBITS_DEVICE void store_widened(const RowProblem& problem, const RowOffsets& offsets,
                                   const Place<kAccess>& at, const RowPack<T>& pack) {
  const std::int64_t row = offsets.of[RowProblem::kOut];
  if (sizeof(T) != 2 || !problem.interleaves) return store(problem.out, row, at, pack);
  T* to = static_cast<T*>(problem.out.data) + row + at.column - (at.column & kPackColumns) / 2;
  Pack<T, 4>{{pack.pairs[0], pack.pairs[2]}}.store_aligned(to);
  Pack<T, 4>{{pack.pairs[1], pack.pairs[3]}}.store_aligned(to + kPackColumns);
}

struct StoreWidened {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    team.drain(producer,
               [&](const auto& at) { store_widened(problem, offsets, at, producer.pack(at)); });
  }
};

struct Mean {
  template <class Team, class Producer>
  SAMEBITS_DEVICE static void drain(Team& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    const float tree = team.reduce(producer, 0.0F, [](float x) { return x; }, arith::Plus{});
    if (!team.leads()) return;
    store_float(problem.summary.data, problem.summary.dtype, offsets.of[RowProblem::kSummary],
                arith::row_mean(tree, problem.count));
  }
};

}  // namespace samebits::gpu
