// The product on Hopper: persistent blocks, in which a warpgroup feeds a ring of stages by TMA and
// one or two warpgroups drain it with wgmma. Every output has one accumulator that walks a shard of
// K upward, so no choice of tile, cluster or order can change a bit.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/gemm/epilogue.cuh"
#include "cuda/sm90/gemm/loader.cuh"
#include "cuda/sm90/gemm/pipeline.cuh"
#include "cuda/sm90/gemm/scale_ring.cuh"
#include "cuda/sm90/gemm/split_k.cuh"
#include "cuda/sm90/gemm/turns.cuh"

namespace samebits::gpu {

// A policy says where a kernel's tiles come from, and where their results go.
struct DensePolicy {
  using Params = WgmmaParams;
  using Schedule = DenseSchedule;
  template <class Config>
  using LoaderOf = Loader<Config>;
  template <class Config>
  using EpilogueOf = Epilogue<Config>;
  // Whether the epilogue finishes a tile only after the next one. If so it has `end_stores` and
  // `between_tiles`, and it decides when the next kernel may start.
  static constexpr bool kDefersTiles = false;
  // Whether the loader has `gathers`, `tokens_of` and `gather`, for an x that TMA cannot load.
  static constexpr bool kMayGather = false;
  static constexpr bool kIsGrouped = false;  // see TileTraits

  static constexpr std::span<const int> widths(OperandFormat format, bool float_out) {
    return widths_of(format, float_out);
  }
};

template <OperandFormat kOperandFormat, class HalfType, class OutType, int kTileWidth,
          Major kWMajor, class Policy>
struct WgmmaConfig : Policy {
  using Cursor = ProducerCursor<typename Policy::Schedule>;
  using Half = HalfType;
  using Out = OutType;
  static constexpr OperandFormat kFormat = kOperandFormat;
  static constexpr int kWidth = kTileWidth;
  static constexpr Major kMajor = kWMajor;
  static constexpr TileTraits kTraits{kWidth, sizeof(Out), kFormat, kMajor, Policy::kIsGrouped};
  static constexpr int kBlockK = kTraits.block_k();
  static constexpr int kDepth = kTraits.depth();
  static constexpr int kChunkColumns = kTraits.chunk_columns();
  static constexpr int kChunks = kWidth / kChunkColumns;
  static constexpr int kWBlockBytes = kWidth * kBlockRowBytes;

  static_assert(kWBlockBytes % 1024 == 0, "a block must start where the swizzle's pattern does");
  static_assert(kChunkColumns >= 16, "a row of a chunk is the narrowest swizzle, 32 bytes");
};

// A file that compiles the kernel includes those of these that it needs.
template <class Config>
class PlainChain;
template <class Config>
class Fp8Chain;
template <class Config>
class WideningChain;
template <class Config>
class WideningLoader;

template <class Config>
using Chain = std::conditional_t<Config::kFormat == OperandFormat::kFp8, Fp8Chain<Config>,
                                 std::conditional_t<Config::kFormat == OperandFormat::kMxfp8Rows,
                                                    WideningChain<Config>, PlainChain<Config>>>;

// A whole warp runs this, which lets the compiler keep the coordinates in uniform registers.
template <class Config>
SAMEBITS_DEVICE void produce(const typename Config::Params& params, Pipeline& pipeline,
                             std::byte* shared, int producer) {
  constexpr TileTraits kTraits = Config::kTraits;
  const int producers = kTraits.producers(params.tiling.consumers);
  const typename Config::Schedule schedule(params, Config::kWidth);
  const typename Config::template LoaderOf<Config> loader(params, schedule);
  typename Config::Cursor cursor(params, schedule);
  if (producer == 0 && cute::elect_one_sync()) loader.prefetch_descriptors();
  for (int stage = producer; stage < params.prefetched_stages; stage += producers) {
    if (cute::elect_one_sync()) loader.prefetch_weights(cursor.tile, stage);
  }
  cursor.skip(producer);
  pipeline.skip(producer);
  const auto wait_for_previous_kernel = [&] {
    cudaGridDependencySynchronize();
    // Only now, so that the next product never overlaps more than this one.
    if (!Config::kDefersTiles) cudaTriggerProgrammaticLaunchCompletion();
  };
  const auto load = [&](int offset, std::uint64_t* barrier) {
    loader.load(cursor.tile, cursor.shard, cursor.stage, shared + offset, barrier);
  };

  if constexpr (Config::kFormat == OperandFormat::kMxfp8Columns) {
    WideningLoader<Config> weights(params, cursor, schedule.first_shard());
    weights.prefetch();
    wait_for_previous_kernel();
    // A turn's weights are read during the turn before, so the loop starts a turn early. Reads
    // ahead of it would share their scoreboard with those in it, and each turn would wait for the
    // next one's.
    auto next_cursor = cursor;
    for (cursor.stage = -producers; cursor.exists(); next_cursor.skip(producers)) {
      WideningLoader<Config> next(params, next_cursor, schedule.first_shard());
      next.read();
      if (cursor.stage >= 0) {
        pipeline.fill_and_write(load, [&](int offset) { weights.write(shared + offset); });
        pipeline.skip(producers);
      }
      cursor = next_cursor;
      weights = next;
    }
  } else {
    ScaleLoader<Config> scales(params, schedule, shared);
    scales.skip(producer);
    wait_for_previous_kernel();
    for (; cursor.exists();
         cursor.skip(producers), pipeline.skip(producers), scales.skip(producers)) {
      const bool has_copies = kTraits.has_scales() && scales.load(cursor);
      if constexpr (Config::kMayGather) {
        if (loader.gathers()) {
          const auto tokens = loader.tokens_of(cursor.tile);  // while the stage is still in use
          pipeline.fill_and_write(load, [&](int offset) {
            loader.gather(cursor.tile, tokens, cursor.stage, shared + offset);
          });
          continue;
        }
      }
      pipeline.fill(load, has_copies);
    }
  }
  // The producers are a power of two, so this count may wrap.
  const unsigned stages = kTraits.is_grouped
                              ? cursor.passed
                              : schedule.size() * params.shards * params.stages_per_shard;
  if (((stages - 1) & (producers - 1)) == producer) pipeline.leave_cluster(producers - 1);
}

// These threads touch global memory only after a stage has arrived, and its producer has by then
// waited for the previous kernel.
template <class Config>
SAMEBITS_DEVICE void consume(const typename Config::Params& params, Pipeline& pipeline,
                             std::byte* shared, int warp) {
  Chain<Config> chain(params, shared, warp);
  typename ParkedSubtrees<Config>::Local parked;
  std::byte* staging =
      shared + params.shared.staging_offset + warp * Config::kTraits.staging_bytes_per_warp();
  ShardTree<Config> tree({parked, staging}, params.shards);
  typename Config::template EpilogueOf<Config> epilogue(params, shared, warp);
  const SplitK<Config> split(params, shared, warp);
  const typename Config::Schedule schedule(params, Config::kWidth);
  // Which of this block's shards takes the addend, or a negative number.
  const int joining_shard = __shfl_sync(~0U, params.joins ? -schedule.first_shard() : -1, 0);

  const Stagger<Config> stagger(params, warp);
  int left = 0;  // of the shard's stages
  const auto run_stage = [&](bool resume, auto... constants) {
    stagger.keep(left--);
    chain.start_stage(
        pipeline.acquire(), resume, [&] { pipeline.release_previous(resume); }, constants...);
    pipeline.advance();
  };
  Tile settling{};  // the tile whose shard was pushed last
  const auto store = [&](const auto& chunk, int index) { epilogue.store(settling, chunk, index); };

  for (const Tile tile : schedule) {
    for (int shard = 0; shard < params.shards; ++shard) {
      left = Config::Schedule::stages_per_shard(params, tile);
      run_stage(false);
      if (unlikely(!tree.is_settled())) {
        tree.carry();
        do {  // a chunk in the shadow of each stage
          tree.settle_chunk(store);
          if (left > 0) run_stage(true);
        } while (!tree.is_settled());
      }
      if constexpr (Config::kDefersTiles) {
        if (shard == 0) epilogue.end_stores(settling);
      }
      chain.specialize([&](auto... constants) {
#pragma unroll 1
        while (left > 0) run_stage(true, constants...);  // NOLINT(bugprone-infinite-loop)
      });
      chain.finish();
      pipeline.release_previous();
      if (unlikely(shard == joining_shard)) epilogue.join_addend(chain.values, tile);
      tree.push(chain.values, shard);
      settling = tile;
    }
    if constexpr (Config::kDefersTiles) {
      epilogue.between_tiles();
      // The next chain ignores them, but only this tells the compiler that their registers were
      // free.
#pragma unroll
      for (float& value : chain.values) value = 0;
    }
  }

  TileChunks<Config>& last = tree.finish();
  const bool has_rows = !split.is_active() || split.join(last);
  if (has_rows) epilogue.store_last(settling, last);
  epilogue.finish(settling, has_rows);
}

template <class Config>
__global__ void __launch_bounds__((kMaxConsumers + 1) * kWarpgroupThreads, 1)
    wgmma_gemm(const __grid_constant__ typename Config::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // A shuffle tells the compiler that a value is the same across the warp. It also keeps the
  // address from being worked out again, from a slow special register, in the inner loops.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  auto* shared = static_cast<std::byte*>(
      __cvta_shared_to_generic(__shfl_sync(~0U, cute::cast_smem_ptr_to_uint(memory), 0)));
  Pipeline pipeline(shared, params);
  pipeline.initialize(params.tiling.consumers);

  const int producer = warp - params.tiling.consumers * kConsumerWarps;
  constexpr TileTraits kTraits = Config::kTraits;
  if (producer >= 0) {
    if constexpr (kTraits.trades_registers()) {
      cutlass::arch::warpgroup_reg_dealloc<kTraits.producer_registers()>();
    }
    produce<Config>(params, pipeline, shared, producer);
    if (params.tiling.split > 1) cluster_sync();
  } else {
    if constexpr (kTraits.trades_registers()) {
      cutlass::arch::warpgroup_reg_alloc<kTraits.consumer_registers()>();
    }
    consume<Config>(params, pipeline, shared, warp);
  }
}

template <OperandFormat kFormat, class Half, class Out, Major kMajor, class Policy = DensePolicy,
          std::size_t kIndex = 0>
const void* kernel_of_width(int width) {
  constexpr auto kChoices = Policy::widths(kFormat, sizeof(Out) == 4);
  if constexpr (kIndex == kChoices.size()) {
    return nullptr;
  } else {
    using Config = WgmmaConfig<kFormat, Half, Out, kChoices[kIndex], kMajor, Policy>;
    if constexpr (is_compiled(Config::kWidth, kMajor)) {
      if (width == Config::kWidth) return reinterpret_cast<const void*>(wgmma_gemm<Config>);
    }
    return kernel_of_width<kFormat, Half, Out, kMajor, Policy, kIndex + 1>(width);
  }
}

template <OperandFormat kFormat, class Half, Major kMajor>
const void* wgmma_kernel(int width, bool float_out) {
  return float_out ? kernel_of_width<kFormat, Half, float, kMajor>(width)
                   : kernel_of_width<kFormat, Half, Half, kMajor>(width);
}

}  // namespace samebits::gpu
