#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* norm_kernel(const RowProblem& problem) {
  return with_float(problem.x.dtype, [&](auto type) {
    using T = decltype(type);
    return problem.producer == RowProblem::Producer::kAddRmsNorm
               ? row_kernel_of<RmsNorm<Input<T, Team<kUsualPacks>, true>>, Store<>>()
               : row_kernel_of<RmsNorm<Input<T, Team<kUsualPacks>>>, Store<>>();
  });
}

}  // namespace samebits::gpu
