#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* softmax_kernel(const RowProblem& problem, TeamKind team) {
  const auto choose = [&]<class T, class Team>() {
    return problem.producer == RowProblem::Producer::kSoftmax
               ? row_kernel_of<Exponential<Elementwise<T, Team>, arith::Softmax>, RoundAndStore>()
               : row_kernel_of<Exponential<Elementwise<T, Team>, arith::LogSoftmax>,
                               RoundAndStore>();
  };
  if (team.packs == kUsualPacks)
    return with_type_and_team<Team<kUsualPacks, Access::kStrided, Reach::kSpans>>(problem, team,
                                                                                  choose);
  return with_half(problem.x.dtype, [&](auto type) {
    return choose
        .template operator()<decltype(type), Team<kManyPacks, Access::kDense, Reach::kOneSpan>>();
  });
}

}  // namespace samebits::gpu
