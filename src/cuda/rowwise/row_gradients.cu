// The backward passes of the row operations. A row has up to four operands, which the registers
// could not hold, so each pass reads them again. All but the first find them in the cache.
#include "core/dispatch.h"
#include "core/gradient_problem.h"
#include "cuda/rowwise/row_pack.cuh"

namespace samebits::gpu {
namespace {

// A Row of arith/row_gradients.h.
template <class T, class Team>
class TeamRow {
  using At = typename Team::At;

 public:
  SAMEBITS_DEVICE TeamRow(Team& team, const RowGradientProblem& problem, const RowOffsets& offsets)
      : team_(team), p_(problem), offsets_(offsets) {}

  template <class Map>
  SAMEBITS_DEVICE float tree(Map map) {
    Mapped<Map> mapped{*this, map};
    return team_.reduce(mapped, 0.0F, [](float term) { return term; }, arith::Plus{});
  }

  template <class Map>
  SAMEBITS_DEVICE void write(Map map) {
    const Mapped<Map> mapped{*this, map};
    for (int span = 0; span < team_.spans(); ++span) {
      // An output may be an input, so the compiler would not start a load before the last store.
      decltype(mapped.values(At{})) results[Team::kPacks];
#pragma unroll
      for (int i = 0; i < Team::kPacks; ++i) results[i] = mapped.values(team_.place(span, i));
      team_.for_each_pack(span, [&](const At& at) { put(at, results[at.pack]); });
    }
  }

 private:
  // A producer, for the team.
  template <class Map>
  struct Mapped {
    const TeamRow& row;
    Map map;

    SAMEBITS_DEVICE void seek(const Team&, int, Pass) const {}

    SAMEBITS_DEVICE auto values(const At& at) const {
      const RowGradientProblem& p = row.p_;
      const Values<float> x = widen(load<T>(p.row.x, row.offsets_.of[RowProblem::kX], at));
      const Values<float> gradient = row.read(p.row.second, RowProblem::kSecond, at);
      const Values<float> third = row.read(p.third, RowProblem::kTotal, at);
      const Values<float> weight = row.weights(at);
      Values<decltype(map(arith::Point{}))> result;
#pragma unroll
      for (int i = 0; i < kPackColumns; ++i) {
        result.of[i] = map({x.of[i], gradient.of[i], third.of[i], weight.of[i], at.column + i});
      }
      return result;
    }
  };

  SAMEBITS_DEVICE Values<float> read(const RowOperand<const void>& operand,
                                     RowProblem::Operand which, const At& at) const {
    return widen(load_or_zeros<T>(operand, offsets_.of[which], at));
  }

  SAMEBITS_DEVICE Values<float> weights(const At& at) const {
    const RowOperand<const void>& weight = p_.row.weight;
    if (weight.data == nullptr) return {1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F};
    return with_float(weight.dtype,
                      [&](auto type) { return widen(load<decltype(type)>(weight, 0, at)); });
  }

  SAMEBITS_DEVICE void put(const At& at, const Values<float>& of_x) const {
    with_float(p_.row.out.dtype, [&](auto type) {
      store(p_.row.out, offsets_.of[RowProblem::kOut], at, narrow<decltype(type)>(of_x));
    });
  }

  SAMEBITS_DEVICE void put(const At& at, const Values<arith::GatedGradients>& both) const {
    Values<float> of_gate;
    Values<float> of_up;
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) {
      of_gate.of[i] = both.of[i].of_gate;
      of_up.of[i] = both.of[i].of_up;
    }
    const RowOperand<void>& out = p_.row.out;
    store(out, offsets_.of[RowProblem::kOut], at, narrow<T>(of_gate));
    store({p_.of_up, out.dtype, out.stride}, offsets_.of[RowProblem::kOut], at, narrow<T>(of_up));
  }

  Team& team_;
  const RowGradientProblem& p_;
  const RowOffsets& offsets_;
};

template <class T, class Team, class Gradient>
__global__ void __maxnreg__(Team::kRegisters)
    row_gradient(const __grid_constant__ RowGradientProblem problem,
                 const __grid_constant__ TeamShape shape) {
  Team team(problem.row, shape);
  const RowOffsets offsets = team.offsets(problem.row);
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  TeamRow<T, Team> row(team, problem, offsets);
  Gradient::solve(problem, row, offsets.of[RowProblem::kSummary], team.leads());
}

}  // namespace

const void* gradient_kernel(const RowGradientProblem& problem, TeamKind team) {
  using Formula = RowGradientProblem::Formula;
  using Any = Team<kFewPacks, Access::kCalled, Reach::kSpans>;
  return with_gradient(problem, [&]<Formula kFormula, auto kWhich>(RowGradient<kFormula, kWhich>) {
    using Gradient = RowGradient<kFormula, kWhich>;
    using Dense =
        Team<gradient_packs(kFormula == Formula::kActivation), Access::kDense, Reach::kOneSpan>;
    return with_float(problem.row.x.dtype, [&](auto type) {
      using T = decltype(type);
      return reinterpret_cast<const void*>(team.dense ? row_gradient<T, Dense, Gradient>
                                                      : row_gradient<T, Any, Gradient>);
    });
  });
}

}  // namespace samebits::gpu
