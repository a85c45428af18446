#include "cuda/rowwise/row_kernel.cuh"

namespace samebits::gpu {
namespace {

template <class T, int kPacks>
const void* kernel_with(const RowProblem& problem) {
  using X = Input<T, Team<kPacks>>;
  using Sink = Store<sizeof(T) == 2>;
  return problem.producer == RowProblem::Producer::kSoftmax
             ? row_kernel_of<Exponential<X, arith::Softmax>, Sink>()
             : row_kernel_of<Exponential<X, arith::LogSoftmax>, Sink>();
}

}  // namespace

const void* softmax_kernel(const RowProblem& problem, int packs) {
  const DType dtype = problem.x.dtype;
  if (packs == kManyPacks) {
    return with_half(dtype,
                     [&](auto type) { return kernel_with<decltype(type), kManyPacks>(problem); });
  }
  return with_float(dtype,
                    [&](auto type) { return kernel_with<decltype(type), kUsualPacks>(problem); });
}

}  // namespace samebits::gpu
