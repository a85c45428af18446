#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {

const void* softmax_kernel(const RowProblem& problem, bool dense, int packs) {
  const auto choose = [&]<class T, class Team>() {
    using Sink = Store<sizeof(T) == 2>;
    return problem.producer == RowProblem::Producer::kSoftmax
               ? row_kernel_of<Exponential<Input<T, Team>, arith::Softmax>, Sink>()
               : row_kernel_of<Exponential<Input<T, Team>, arith::LogSoftmax>, Sink>();
  };
  if (packs == kUsualPacks) return with_type_and_team(problem, dense, choose);
  return with_half(problem.x.dtype, [&](auto type) {
    return choose.template operator()<decltype(type), Team<kManyPacks, true>>();
  });
}

}  // namespace samebits::gpu
