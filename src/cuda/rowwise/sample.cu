// Sampling and scoring on the GPU. A team reads its row of logits once, and keeps it in registers
// for every pass that follows.
#include <climits>

#include "core/sample_problem.h"
#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {
namespace {

// A Row of arith::Sampler. All of the team's threads get the same results, and so stay together.
template <class T, class Team>
class TeamRow {
 public:
  SAMEBITS_DEVICE TeamRow(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : team_(team),
        logits_(team, problem, offsets),
        first_(static_cast<const T*>(problem.x.data) + offsets.of[RowProblem::kX]),
        stride_(problem.x.stride) {}

  SAMEBITS_DEVICE std::int64_t width() const { return team_.width(); }
  SAMEBITS_DEVICE float logit(int token) const { return arith::widen(first_[token * stride_]); }

  SAMEBITS_DEVICE float largest() {
    return team_.reduce(logits_, -INFINITY, [](float x) { return x; }, arith::Larger{});
  }

  template <class Map>
  SAMEBITS_DEVICE float tree(Map map) {
    logits_.forget_origin();
    return team_.reduce(logits_, 0.0F, map, arith::Plus{});
  }

  template <class Holds>
  SAMEBITS_DEVICE int count(Holds holds) {
    logits_.forget_origin();
    return team_.reduce(
        logits_, 0, [&](float x) { return holds(x) ? 1 : 0; }, [](int a, int b) { return a + b; });
  }

  template <class Key>
  SAMEBITS_DEVICE int first_largest(Key key) {
    arith::Leader leader;
    for (int span = 0; span < team_.spans(); ++span) {
      logits_.seek(team_, span, Pass::kEarlier);
      // A key is long, and unrolled they would neither fit the registers nor the instruction cache.
#pragma unroll 1
      for (int pack = 0; pack < Team::kPacks; ++pack) race(leader, team_.place(span, pack), key);
    }
    const float best = team_.across_row(leader.key, -INFINITY, arith::Larger{});
    return team_.across_row(leader.key == best ? leader.token : INT_MAX, INT_MAX,
                            [](int a, int b) { return min(a, b); });
  }

 private:
  // Registers cannot be indexed at run time, only chosen among.
  SAMEBITS_DEVICE RowPack<T> held(int pack) const {
    RowPack<T> chosen = logits_.pack({0, 0, 0});
#pragma unroll
    for (int i = 1; i < Team::kPacks; ++i) {
      if (i == pack) chosen = logits_.pack({i, 0, 0});
    }
    return chosen;
  }

  template <class Key>
  SAMEBITS_DEVICE void race(arith::Leader& leader, const typename Team::At& at, Key key) const {
    const Values<float> values = widen(held(at.pack));
#pragma unroll
    for (int first = 0; first < kPackColumns; first += arith::kQuadTokens) {
      arith::Quad<float> logits;
#pragma unroll
      for (int i = 0; i < arith::kQuadTokens; ++i) {
        logits.of[i] = first + i < at.valid ? values.of[first + i] : -INFINITY;
      }
      const int quad = (static_cast<int>(at.column) + first) / arith::kQuadTokens;
      leader.see(quad, key(quad, logits));
    }
  }

  Team& team_;
  Elementwise<T, Team> logits_;
  const T* first_;
  std::int64_t stride_;
};

template <class T, class Team, class Problem>
__global__ void __maxnreg__(Team::kRegisters)
    solve_logits(const __grid_constant__ Problem problem, const __grid_constant__ TeamShape shape) {
  Team team(problem.logits, shape);
  const RowOffsets offsets = team.offsets(problem.logits);
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  TeamRow<T, Team> row(team, problem.logits, offsets);
  problem.template solve<T>(row, offsets.of[RowProblem::kSummary], team.leads());
}

}  // namespace

const void* sampling_kernel(const RowProblem& logits, TeamKind team) {
  return with_type_and_team(logits, team, [&]<class T, class Team>() {
    return reinterpret_cast<const void*>(solve_logits<T, Team, SampleProblem>);
  });
}

const void* scoring_kernel(const RowProblem& logits, TeamKind team) {
  return with_type_and_team(logits, team, [&]<class T, class Team>() {
    return reinterpret_cast<const void*>(solve_logits<T, Team, ScoreProblem>);
  });
}

}  // namespace samebits::gpu
