// Attention on Hopper: persistent blocks, in which one warpgroup finds works and loads their tiles,
// and two run wgmma and the softmax on them. Prefill and decode are this one kernel. They differ in
// how many of a block's rows are real, and in whether a query's segments are merged here or by
// merge_kernel.cu.
#include <cutlass/arch/reg_reconfig.h>

#include "core/dispatch.h"
#include "cuda/attention/consumer.cuh"
#include "cuda/attention/producer.cuh"
#include "cuda/attention/scheduler.cuh"

namespace samebits::gpu::attention {
namespace {

constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *static_cast<Shared<kHeadSize>*>(
      __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(memory))));
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  if (warp == 0) shared.initialize(params.consumers);
  __syncthreads();

  if (warp >= kConsumers * kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const int producer = warp - kConsumers * kConsumerWarps;
    if (producer < kProducers) {
      Producer<T, kHeadSize>(params, shared, producer).run();
    } else {
      Scheduler<T, kHeadSize>(params, shared).run();
    }
  } else {
    // These touch global memory only once they have a work, and the scheduler has by then waited
    // for the previous kernel.
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    if (warp < params.consumers * kConsumerWarps)
      Consumer<T, kHeadSize>(params, shared, warp).run();
  }
}

template <class T, int kHeadSize>
Kernel kernel() {
  static_assert(sizeof(Shared<kHeadSize>) <= 227 << 10);
  return {reinterpret_cast<const void*>(attend<T, kHeadSize>), sizeof(Shared<kHeadSize>)};
}

}  // namespace

Kernel main_kernel(DType dtype, int head_size) {
  return with_half(dtype, [&]<class T>(T) {
    return with_head_size(head_size, [](auto size) { return kernel<T, decltype(size)::value>(); });
  });
}

}  // namespace samebits::gpu::attention
