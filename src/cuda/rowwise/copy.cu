// A tensor of any strides, made contiguous. A thread takes 16 bytes of a row.
#include "cuda/common/pack.cuh"
#include "cuda/rowwise/launch.h"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyProblem p) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t packs = ceil_div(p.width, Pack<T>::kSize);
  const std::int64_t row = thread / packs;
  if (row >= p.rows.count) return;
  const std::int64_t column = (thread - row * packs) * Pack<T>::kSize;
  const int valid = static_cast<int>(lesser(p.width - column, Pack<T>::kSize));
  const T* from = static_cast<const T*>(p.from) + p.rows.offsets(row).of[0] + column * p.stride;
  Pack<T>::load(from, p.stride, valid)
      .store(static_cast<T*>(p.to) + row * p.width + column, 1, valid);
}

}  // namespace

void make_contiguous(const Gpu& gpu, const CopyProblem& problem, Stream stream) {
  const std::int64_t size = size_of(problem.dtype);
  const auto kernel = size == 1   ? copy_kernel<arith::E4M3>
                      : size == 2 ? copy_kernel<arith::BFloat16>
                                  : copy_kernel<float>;
  const std::int64_t threads = problem.rows.count * ceil_div(problem.width * size, 16);
  launch_kernel(gpu, "copy",
                {.kernel = reinterpret_cast<const void*>(kernel),
                 .blocks = ceil_div(threads, kThreads),
                 .threads = kThreads},
                stream, problem);
}

}  // namespace samebits::gpu
