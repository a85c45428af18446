#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* reduction_kernel(const RowProblem& problem, bool dense) {
  return with_type_and_team(problem, dense, [&]<class T, class Team>() {
    return problem.sink == RowProblem::Sink::kMean ? row_kernel_of<Input<T, Team>, Mean>()
                                                   : row_kernel_of<Input<T, Team>, QuantizeToken>();
  });
}

}  // namespace samebits::gpu
