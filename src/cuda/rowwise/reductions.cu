#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* reduction_kernel(const RowProblem& problem, TeamKind team) {
  return with_type_and_team<Team<kUsualPacks, Access::kStrided, Reach::kSpans>>(
      problem, team,
      [&]<class T, class Team>() { return row_kernel_of<Elementwise<T, Team>, Mean>(); });
}

}  // namespace samebits::gpu
