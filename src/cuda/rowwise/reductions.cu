#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* reduction_kernel(const RowProblem& problem) {
  return with_float(problem.x.dtype, [&](auto type) {
    using X = Input<decltype(type), Team<kUsualPacks>>;
    return problem.sink == RowProblem::Sink::kMean ? row_kernel_of<X, Mean>()
                                                   : row_kernel_of<X, QuantizeToken>();
  });
}

}  // namespace samebits::gpu
