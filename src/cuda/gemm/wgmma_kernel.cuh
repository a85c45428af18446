// The product on Hopper: persistent blocks, in which a warpgroup feeds a ring of stages by TMA and
// one or two warpgroups drain it with wgmma. Every output has one accumulator that walks a shard of
// K upward, so no choice of tile, cluster or order can change a bit.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/loader.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/split.cuh"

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

  static_assert(kWBlockBytes % 1024 == 0, "a block must start where the swizzle's pattern does");
  static_assert(kChunkColumns >= 16, "a row of a chunk is the narrowest swizzle, 32 bytes");
};

// A whole warp runs this, which lets the compiler keep the coordinates in uniform registers.
template <class Config>
SAMEBITS_DEVICE void produce(const WgmmaParams& params, Pipeline& pipeline, std::byte* shared,
                             int producer) {
  const Schedule schedule(params, Config::kWidth);
  const Loader<Config> loader(params, schedule);
  if (producer == 0 && cute::elect_one_sync()) loader.prefetch_descriptors();

  unsigned turn = 0;
  for (const Tile tile : schedule) {
    if (turn == 0) {
      for (int stage = producer; stage < params.prefetched_stages; stage += kProducers) {
        if (cute::elect_one_sync()) loader.prefetch_weights(tile, stage);
      }
      cudaGridDependencySynchronize();
      // Only now, so that the next kernel never overlaps more than this one.
      cudaTriggerProgrammaticLaunchCompletion();
    }
    for (int shard = 0; shard < params.shards; ++shard) {
      for (int stage = 0; stage < params.stages_per_shard; ++stage, pipeline.advance()) {
        if (turn++ % kProducers != producer) continue;
        pipeline.fill([&](int offset, std::uint64_t* barrier) {
          loader.load(tile, shard, stage, shared + offset, barrier);
        });
      }
    }
  }
}

// These threads touch global memory only after a stage has arrived, and its producer has by then
// waited for the previous kernel.
template <class Config>
SAMEBITS_DEVICE void consume(const WgmmaParams& params, Pipeline& pipeline, std::byte* shared,
                             int warp) {
  Accumulator<Config> chain(shared, params.shared.x_rows, warp / (kConsumerRows / kWarpRows));
  ParkedSubtrees<Config> parked;
  ShardTree<Config> tree(parked, params.shards);
  Epilogue<Config> epilogue(params, shared, warp);
  const Split<Config> split(params, shared, warp);
  const Schedule schedule(params, Config::kWidth);
  // Which of this block's shards takes the addend, or a negative number.
  const int joining_shard = __shfl_sync(~0U, params.joins ? -schedule.first_shard() : -1, 0);

  const auto run_stage = [&](bool resume) {
    chain.start_stage(pipeline.acquire(), resume, [&] { pipeline.release_previous(resume); });
    pipeline.advance();
  };
  Tile settling{};  // the tile whose shard was pushed last
  const auto store = [&](const auto& chunk, int index) { epilogue.store(settling, chunk, index); };

  for (const Tile tile : schedule) {
    for (int shard = 0; shard < params.shards; ++shard) {
      run_stage(false);
      tree.carry();
      int stage = 1;
      for (; !tree.is_settled(); ++stage) {  // a chunk in the shadow of each stage
        tree.settle_chunk(store);
        if (stage < params.stages_per_shard) run_stage(true);
      }
#pragma unroll 1
      for (; stage < params.stages_per_shard; ++stage) run_stage(true);
      chain.finish();
      pipeline.release_previous();
      if (shard == joining_shard) epilogue.join_addend(chain, tile);
      tree.push(chain, shard);
      settling = tile;
    }
  }

  tree.carry();
  const auto store_last = [&](const auto& chunk, int index) {
    epilogue.store_last(settling, chunk, index);
  };
  if (split.is_active()) {
    while (!tree.is_settled())
      tree.settle_chunk([&](const auto& chunk, int index) { split.send(chunk, index); });
    pipeline.leave();
    pipeline.wait_until_all_have_left();
    if (!split.owns_rows()) return;
    for (int index = 0; index < Config::kChunks; ++index) store_last(split.sum(index), index);
    epilogue.finish();
  } else {
    pipeline.leave();
    while (!tree.is_settled()) tree.settle_chunk(store_last);
    epilogue.finish();
    pipeline.wait_until_all_have_left();
  }
}

template <class Config>
__global__ void __launch_bounds__((kMaxConsumers + 1) * kWarpgroupThreads, 1)
    wgmma_gemm(const __grid_constant__ WgmmaParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // A shuffle tells the compiler that a value is the same across the warp. It also keeps the
  // address from being worked out again, from a slow special register, in the inner loops.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  auto* shared = static_cast<std::byte*>(
      __cvta_shared_to_generic(__shfl_sync(~0U, cute::cast_smem_ptr_to_uint(memory), 0)));
  Pipeline pipeline(shared, params);
  pipeline.initialize(params.tiling.consumers);

  const int producer = warp - params.tiling.consumers * (kConsumerRows / kWarpRows);
  if (producer >= 0) {
    if constexpr (Config::kTraits.trades_registers()) cutlass::arch::warpgroup_reg_dealloc<24>();
    produce<Config>(params, pipeline, shared, producer);
    pipeline.leave();
    pipeline.wait_until_all_have_left();
  } else {
    if constexpr (Config::kTraits.trades_registers()) cutlass::arch::warpgroup_reg_alloc<240>();
    consume<Config>(params, pipeline, shared, warp);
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
