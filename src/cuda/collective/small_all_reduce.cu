// The one-shot all-reduce of a pack for each thread, as in decoding. Its time is that of its
// instructions, so it leaves out all of Exchange that it can. To a peer the two are the same.
#include "core/dispatch.h"
#include "cuda/collective/block_team.cuh"
#include "cuda/collective/collective_kernels.h"
#include "cuda/collective/rank_sum.cuh"

namespace samebits::gpu {
namespace {

template <class T>
__global__ void __maxnreg__(kCollectiveRegisters)
    small_all_reduce(const __grid_constant__ HeapHandle heap,
                     const __grid_constant__ Collective call) {
  const int within = threadIdx.x * sizeof(Pack<T>);
  const int at = blockIdx.x * kSmallPieceBytes + within;
  const bool is_real = at < call.x.bytes;
  const BlockTeam team(heap);
  const Pack<T> own = is_real ? Pack<T>::load_aligned(call.x.data + at) : Pack<T>{};
  Channel<BlockTeam> channel(team, heap, blockIdx.x);
  const std::byte** sources = team.inbound().sources;
  if (channel.is_intact()) {
    own.store_aligned(channel.outbox() + within);
    channel.meet(call.request, true, Collective::kNotLent,
                 [&](int peer, const Post&) { sources[peer] = channel.offered_by(peer); });
  }
  team.finish_meeting();
  if (!is_real) return;
  std::byte* out = call.outputs[Collective::kData].data + at;
  if (channel.is_intact()) {
    const RankPacks<> packs{sources, heap.world_size, within, 0, kSmallPieceBytes};
    return packs.tree<T, T>(0).store_aligned(out);
  }
  for (int i = 0; i < sizeof(Pack<T>); ++i) out[i] = nan_byte(i, call.x.dtype);
}

}  // namespace

const void* small_all_reduce_kernel(DType dtype) {
  return with_float(dtype, [](auto type) {
    return reinterpret_cast<const void*>(small_all_reduce<decltype(type)>);
  });
}

}  // namespace samebits::gpu
