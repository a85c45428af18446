#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* norm_kernel(const RowProblem& problem, bool dense) {
  return with_type_and_team(problem, dense, [&]<class T, class Team>() {
    return problem.producer == RowProblem::Producer::kAddRmsNorm
               ? row_kernel_of<RmsNorm<Input<T, Team, true>>, Store<>>()
               : row_kernel_of<RmsNorm<Input<T, Team>>, Store<>>();
  });
}

}  // namespace samebits::gpu
