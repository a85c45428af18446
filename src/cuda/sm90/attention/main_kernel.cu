// Attention on Hopper: persistent blocks, in which one warpgroup finds work items and loads their
// tiles, and the others run wgmma and the softmax on them. It takes any problem. Where there are
// too few rows to fill the GPU, a query's segments are spread over blocks, and merged by
// merge_kernel.cu.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/attention/consumer.cuh"
#include "cuda/sm90/attention/producer.cuh"
#include "cuda/sm90/attention/scheduler.cuh"

namespace samebits::gpu::attention {
namespace {

template <class Config>
__global__ void __launch_bounds__(threads_for(Config::kHeadSize), 1)
    attend(const __grid_constant__ Params params) {
  constexpr int kConsumers = consumers_for(Config::kHeadSize);
  // Wide heads leave the producers so few that they spill.
  constexpr int kProducerRegisters = Config::kHeadSize == 64 ? 56 : kConsumers == 3 ? 32 : 40;
  constexpr int kConsumerRegisters =
      ((64 << 10) / kWarpgroupThreads - kProducerRegisters) / kConsumers / 8 * 8;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *static_cast<Shared<Config::kHeadSize>*>(
      __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(memory))));
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  if (params.follows_decode) {
    // That kernel let this one start only after its own wait, so the offsets are final.
    __threadfence();
    if (has_single_queries(params.problem)) {
      cudaTriggerProgrammaticLaunchCompletion();
      if (blockIdx.x == 0) cudaGridDependencySynchronize();  // for whatever waits for this kernel
      return;
    }
  }
  if (warp == 0) shared.initialize(params.consumers);
  __syncthreads();

  if (warp >= kConsumers * kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const int producer = warp - kConsumers * kConsumerWarps;
    if (producer < kProducers) {
      Producer<Config>(params, shared, producer).run();
    } else {
      Scheduler<Config>(params, shared).run();
    }
  } else {
    // These touch global memory only once they have a work item, and the scheduler has by then
    // waited for the previous kernel.
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    if (warp < params.consumers * kConsumerWarps) Consumer<Config>(params, shared, warp).run();
  }
}

// A memset would keep both of its neighbours from starting early. Whatever waits for this kernel
// has also waited for the one before it.
__global__ void clear(int* counter) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  *counter = 0;
}

}  // namespace

const void* clearing_kernel() { return reinterpret_cast<const void*>(clear); }

Kernel main_kernel(const AttentionProblem& problem) {
  return with_plainest_config(problem, []<class Config>(Config) {
    constexpr int kSharedBytes = sizeof(Shared<Config::kHeadSize>);
    static_assert(kSharedBytes <= 227 << 10);
    return Kernel{reinterpret_cast<const void*>(attend<Config>), kSharedBytes};
  });
}

}  // namespace samebits::gpu::attention
