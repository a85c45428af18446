// The product on Hopper: persistent blocks, in which one thread feeds a ring of stages by TMA and
// one or two warpgroups drain it with wgmma. Every output has one accumulator that walks a shard of
// K upward, so no choice of tile, cluster or order can change a bit.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/loader.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace samebits::gpu {

template <class InType, class OutType, int kTileWidth, Major kWMajor>
struct WgmmaConfig {
  using In = InType;
  using Out = OutType;
  static constexpr int kWidth = kTileWidth;
  static constexpr Major kMajor = kWMajor;
  static constexpr TileTraits kTraits{kWidth, sizeof(Out)};
  static constexpr int kDepth = kTraits.depth();
  static constexpr int kChunkColumns = kTraits.chunk_columns();
  static constexpr int kChunks = kWidth / kChunkColumns;
  static constexpr int kWBlockBytes = kWidth * kBlockRowBytes;
  static constexpr int kMaxThreads = kMaxConsumers * kWarpgroupThreads + kTraits.producer_threads();
  static constexpr int kMinBlocks = kTraits.blocks_per_multiprocessor();

  static_assert(kWBlockBytes % 1024 == 0, "a block must start where the swizzle's pattern does");
  static_assert(kChunkColumns >= 16, "a row of a chunk is the narrowest swizzle, 32 bytes");
};

template <class Config>
SAMEBITS_DEVICE void produce(const WgmmaParams& params, Pipeline& pipeline) {
  const Schedule schedule(params, Config::kWidth);
  const Loader<Config> loader(params, schedule);
  loader.prefetch_descriptors();
  const Tile first = *schedule.begin();
  for (int i = 0; i < params.prefetched_stages; ++i) {
    loader.prefetch_weights(first, i / params.stages_per_shard, i % params.stages_per_shard);
  }
  cudaGridDependencySynchronize();

  for (const Tile tile : schedule) {
    for (int shard = 0; shard < params.shards; ++shard) {
      for (int stage = 0; stage < params.stages_per_shard; ++stage) {
        pipeline.fill([&](std::byte* to, std::uint64_t* barrier) {
          loader.load(tile, shard, stage, to, barrier);
        });
      }
    }
  }
}

template <class Config>
SAMEBITS_DEVICE void consume(const WgmmaParams& params, Pipeline& pipeline, std::byte* shared,
                             int warp) {
  const Schedule schedule(params, Config::kWidth);
  const int consumer = warp / (kConsumerRows / kWarpRows);
  Accumulator<Config> chain;
  ParkedSubtrees<Config> parked;
  ShardTree<Config> tree(parked, params.shards);
  Epilogue<Config> epilogue(params, shared, warp);

  Tile settling{};  // the tile whose shard was pushed last
  const auto settle_chunk = [&] {
    tree.settle_chunk(
        [&](const Chunk<Config>& chunk, int index) { epilogue.store(settling, chunk, index); });
  };

  // These threads touch global memory only after a stage has arrived, and the producer has by then
  // waited for the previous kernel.
  for (const Tile tile : schedule) {
    for (int shard = 0; shard < params.shards; ++shard) {
      for (int stage = 0; stage < params.stages_per_shard; ++stage) {
        chain.start_stage(pipeline.acquire(), params.shared.x_rows, consumer, stage > 0);
        chain.template wait<1>();
        if (stage > 0) pipeline.release(1);
        while (!tree.is_settled()) {
          settle_chunk();
          if (stage + 1 < params.stages_per_shard)
            break;  // a chunk to a stage, while there are any
        }
      }
      chain.template wait<0>();
      pipeline.release(0);
      if (shard == 0 && params.addend.data != nullptr) epilogue.join_addend(chain, tile);
      tree.push(chain, shard);
      settling = tile;
    }
  }
  while (!tree.is_settled()) settle_chunk();
  epilogue.finish();
}

template <class Config>
__global__ void __launch_bounds__(Config::kMaxThreads, Config::kMinBlocks)
    wgmma_gemm(const __grid_constant__ WgmmaParams params) {
  extern __shared__ __align__(1024) std::byte shared[];
  cudaTriggerProgrammaticLaunchCompletion();
  Pipeline pipeline(shared, params);
  pipeline.initialize(params.tiling.consumers);

  // The shuffle tells the compiler that the whole warp takes the same branch.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int consumer_warps = params.tiling.consumers * (kConsumerRows / kWarpRows);
  if (warp >= consumer_warps) {
    if constexpr (Config::kTraits.trades_registers()) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == consumer_warps && cute::elect_one_sync()) produce<Config>(params, pipeline);
    __syncwarp();
    pipeline.finish();
  } else {
    if constexpr (Config::kTraits.trades_registers()) cutlass::arch::warpgroup_reg_alloc<232>();
    consume<Config>(params, pipeline, shared, warp);
    pipeline.finish();
  }
}

template <class In, class Out, Major kMajor, const auto& kChoices, std::size_t kIndex = 0>
const void* kernel_of_width(int width) {
  if constexpr (kIndex == kChoices.size()) {
    return nullptr;
  } else {
    using Config = WgmmaConfig<In, Out, kChoices[kIndex], kMajor>;
    if (width == Config::kWidth) return reinterpret_cast<const void*>(wgmma_gemm<Config>);
    return kernel_of_width<In, Out, kMajor, kChoices, kIndex + 1>(width);
  }
}

template <class In, Major kMajor>
const void* wgmma_kernel(int width, bool float_out) {
  return float_out ? kernel_of_width<In, float, kMajor, kFloatWidths>(width)
                   : kernel_of_width<In, In, kMajor, kWidths>(width);
}

}  // namespace samebits::gpu
