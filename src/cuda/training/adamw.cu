// AdamW in one pass over memory. A thread takes a pack of each tensor.
#include "cuda/rowwise/row_pack.cuh"
#include "cuda/training/launch.h"

namespace samebits::gpu::training {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) adamw(const __grid_constant__ AdamWStep p) {
  const std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPackColumns;
  if (first >= p.count) return;
  const int valid = static_cast<int>(lesser(p.count - first, kPackColumns));
  const auto read = [&]<class Stored>(const Stored* tensor) {
    return tensor == nullptr ? Values<float>{}
                             : widen(RowPack<Stored>::load(tensor + first, 1, valid));
  };
  const auto write = [&]<class Stored>(Stored* tensor, const Values<float>& values) {
    if (tensor != nullptr) narrow<Stored>(values).store(tensor + first, 1, valid);
  };
  const Values<float> weight = read(static_cast<const T*>(p.weight));
  const Values<float> gradient = read(static_cast<const T*>(p.gradient));
  Values<float> master = read(p.master);
  Values<float> mean = read(p.mean);
  Values<float> mean_square = read(p.mean_square);
  Values<float> largest = read(p.largest);
#pragma unroll
  for (int i = 0; i < kPackColumns; ++i) {
    const arith::AdamWValue value = p.settings.step<T>(
        {master.of[i], mean.of[i], mean_square.of[i], largest.of[i]}, weight.of[i], gradient.of[i]);
    master.of[i] = value.master;
    mean.of[i] = value.mean;
    mean_square.of[i] = value.mean_square;
    largest.of[i] = value.largest;
  }
  write(static_cast<T*>(p.weight), master);
  write(p.master, master);
  write(p.mean, mean);
  write(p.mean_square, mean_square);
  write(p.largest, largest);
}

}  // namespace

void run(const Gpu& gpu, const AdamWStep& step, Stream stream) {
  const void* kernel =
      with_float(step.dtype, []<class T>(T) { return reinterpret_cast<const void*>(adamw<T>); });
  launch_kernel(gpu, "adamw",
                {.kernel = kernel,
                 .blocks = ceil_div(step.count, kThreads * kPackColumns),
                 .threads = kThreads},
                stream, step);
}

}  // namespace samebits::gpu::training
