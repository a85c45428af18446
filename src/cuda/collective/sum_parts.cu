// The tree over parts that some other transport has brought together.
#include "core/dispatch.h"
#include "cuda/collective/collective_kernels.h"
#include "cuda/collective/rank_sum.cuh"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 256;

template <class Sum, class T>
__global__ void __launch_bounds__(kThreads) sum_parts_kernel(const PartsProblem p) {
  const std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * Pack<T>::kSize;
  if (first >= p.elements) return;
  const int valid = static_cast<int>(lesser(p.elements - first, Pack<T>::kSize));
  using Sums = Pack<Sum, Pack<T>::kSize>;
  arith::TreeSum<Sums, kPartLevels> tree(p.count);
  Sums total{};
  for (std::int64_t part = 0; part < p.count; ++part) {
    const T* from = static_cast<const T*>(p.parts) + part * p.elements + first;
    total = tree.push(convert<Sum>(Pack<T>::load(from, 1, valid)),
                      [](const Sums& a, const Sums& b) { return a + b; });
  }
  convert<T>(total).store(static_cast<T*>(p.out) + first, 1, valid);
}

}  // namespace

void sum_parts(const Gpu& gpu, const PartsProblem& problem, Stream stream) {
  with_float(problem.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = problem.widens ? sum_parts_kernel<float, T> : sum_parts_kernel<T, T>;
    launch_kernel(gpu, "sum_parts",
                  {.kernel = reinterpret_cast<const void*>(kernel),
                   .blocks = ceil_div(problem.elements, kThreads * Pack<T>::kSize),
                   .threads = kThreads},
                  stream, problem);
  });
}

}  // namespace samebits::gpu
