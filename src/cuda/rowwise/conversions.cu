#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* conversion_kernel(const RowProblem& problem, TeamKind team) {
  return with_type_and_team(problem, team, [&]<class T, class Team>() {
    if (problem.producer == RowProblem::Producer::kDequantize) {
      return row_kernel_of<Dequantized<T, Team>, StoreWidened>();
    }
    return problem.sink == RowProblem::Sink::kRoundToMxfp8
               ? row_kernel_of<Elementwise<T, Team>, RoundToMxfp8>()
               : quantizing_kernel<Elementwise<T, Team>>(problem);
  });
}

}  // namespace samebits::gpu
