#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {
namespace {

template <class T, class Team>
using Norm = RmsNorm<Elementwise<T, Team>>;

template <class T, class Team>
using AddNorm = RmsNorm<Elementwise<T, Team, RowProblem::Producer::kAdd>>;

}  // namespace

const void* norm_kernel(const RowProblem& problem, TeamKind team) {
  const bool adds = problem.producer == RowProblem::Producer::kAddRmsNorm;
  const auto choose = [&]<class T, class Team>() {
    return adds ? storing_or_quantizing_kernel<AddNorm<T, Team>>(problem)
                : storing_or_quantizing_kernel<Norm<T, Team>>(problem);
  };
  if (!team.dense || team.reach == Reach::kOneSpan)
    return with_type_and_team(problem, team, choose);
  return with_half(problem.x.dtype, [&](auto type) {
    using T = decltype(type);
    using Band = Team<kUsualPacks, Access::kDense, Reach::kSpans>;
    if (team.reach == Reach::kOneBlock) {
      return choose.template operator()<T, Team<kUsualPacks, Access::kDense, Reach::kOneBlock>>();
    }
    return adds ? row_kernel_of<AddNorm<T, Band>, QuantizeGroups>()
                : row_kernel_of<Norm<T, Band>, QuantizeGroups>();
  });
}

}  // namespace samebits::gpu
