#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* activation_kernel(const RowProblem& problem, TeamKind team) {
  using enum RowProblem::Producer;
  return with_type_and_team(problem, team, [&]<class T, class Team>() {
    if (problem.producer == kAdd) return row_kernel_of<Elementwise<T, Team, kAdd>, Store>();
    if (problem.producer == kSoftcap) return row_kernel_of<Elementwise<T, Team, kSoftcap>, Store>();
    return arith::with_activation(problem.activation, [&]<Activation kWhich>() {
      return storing_or_quantizing_kernel<Elementwise<T, Team, kActivation, kWhich>>(problem);
    });
  });
}

}  // namespace samebits::gpu
