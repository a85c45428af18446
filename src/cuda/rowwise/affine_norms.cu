#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* affine_norm_kernel(const RowProblem& problem, TeamKind team) {
  return with_type_and_team(problem, team, [&]<class T, class Team>() {
    return storing_or_quantizing_kernel<AffineNorm<T, Team>>(problem);
  });
}

}  // namespace samebits::gpu
