// The gradients of attention's keys and values, or of its queries: persistent blocks, in which one
// warpgroup finds work items and loads their tiles, and two run wgmma on them.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/attention/backward/consumer.cuh"
#include "cuda/sm90/attention/backward/producers.cuh"

namespace samebits::gpu::attention::backward {
namespace {

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// The queries' run reads nothing that the keys' run writes, so its blocks start as those finish.
// Each waits only before it exits, so that whatever waits for it has waited for both.
template <class Config, Side kSide>
__global__ void __launch_bounds__(kThreads, 1)
    attend_backward(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *static_cast<Shared<Config::kHeadSize>*>(
      __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(memory))));
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  if (warp == 0) shared.initialize();
  __syncthreads();
  if (kSide == kKeys) cudaTriggerProgrammaticLaunchCompletion();

  if (const int producer = warp - kConsumers * kConsumerWarps; producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    Producers<Config, kSide> producers(params, shared);
    if (producer < kMatrices) {
      producers.stream(producer);
    } else if (producer == kMatrices) {
      producers.hold();
    } else {
      producers.schedule();
      if (kSide == kQueries) cudaGridDependencySynchronize();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer<Config, kSide>(params, shared, warp).run();
  }
}

}  // namespace

Kernel main_kernel(const AttentionProblem& problem, Side side) {
  return with_config<kWidestHead>(problem, [&]<class Config>(Config) {
    constexpr int kSharedBytes = sizeof(Shared<Config::kHeadSize>);
    static_assert(kSharedBytes <= 227 << 10);
    const auto kernel =
        side == kKeys ? attend_backward<Config, kKeys> : attend_backward<Config, kQueries>;
    return Kernel{reinterpret_cast<const void*>(kernel), kSharedBytes};
  });
}

}  // namespace samebits::gpu::attention::backward
