// A consumer warp's dealings with global memory: the addend that it reads, and the output.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "arith/formulas.h"
#include "cuda/sm90/gemm/schedule.cuh"
#include "cuda/sm90/gemm/shard_tree.cuh"

namespace samebits::gpu {

template <class Config>
class Epilogue {
 public:
  SAMEBITS_DEVICE Epilogue(const WgmmaParams& params, std::byte* shared, int warp)
      : p_(params),
        first_row_(warp * kWarpRows),
        own_rows_(shared + first_row_ * kBlockRowBytes),
        staging_(shared + params.shared.staging_offset + warp * kStagingBytes) {}

  SAMEBITS_DEVICE void join_addend(TileValues<Config>& chain, const Tile& tile) const {
    if (p_.addend.data == nullptr) {
#pragma unroll
      for (int i = 0; i < Config::kWidth / 2; ++i)
        chain[i] = arith::join_addend(chain[i], p_.alpha, p_.beta, 0.0F);
    } else if (p_.addend.dtype == DType::kFloat32) {
      join<float>(chain, tile);
    } else {
      join<typename Config::Half>(chain, tile);
    }
  }

  SAMEBITS_DEVICE void store(const Tile& tile, const Chunk<Config>& chunk, int index) {
    if (!is_staged()) return store_from_registers(tile, chunk, index);
    if (is_past_edge(tile)) return;
    store_staged(chunk, [&](const std::byte* buffer) { send(buffer, tile, index); });
  }

  // Nothing hides the last tile's stores, so they must not wait for one another. Each chunk gets a
  // buffer of its own: this warp's rows of x in the ring, which nothing reads or fills any more.
  SAMEBITS_DEVICE void store_last(const Tile& tile, const TileChunks<Config>& chunks) {
    if (!is_staged() || !Config::kTraits.stores_through_ring()) {
      constexpr int kUnrolled = Config::kWidth < 64 ? Config::kChunks : 1;
#pragma unroll kUnrolled
      for (int i = 0; i < Config::kChunks; ++i) store(tile, chunk_at<Config>(chunks, i), i);
      return;
    }
    if (is_past_edge(tile)) return;
    constexpr int kOwnBytes = kWarpRows * kBlockRowBytes;
    static_assert(Config::kChunks * kChunkBytes <= kProducers * kOwnBytes ||
                  !Config::kTraits.can_stage_output());
    const auto buffer = [&](int index) {
      const int offset = index * kChunkBytes;
      return own_rows_ + offset / kOwnBytes * p_.shared.stage_bytes + offset % kOwnBytes;
    };
    for_each_chunk<Config>([&](int i) { stage(buffer(i), chunks[i]); });
    send_staged([&] { for_each_chunk<Config>([&](int i) { send(buffer(i), tile, i); }); });
  }

  SAMEBITS_DEVICE bool is_staged() const { return Config::kTraits.can_stage_output() && p_.staged; }

  // Shared memory has to outlive the stores that read it.
  SAMEBITS_DEVICE void finish(const Tile&, bool) const {
    if (is_staged()) cute::tma_store_wait<0>();
  }

 protected:
  using Out = typename Config::Out;

  SAMEBITS_DEVICE int first_row(const Tile& tile) const { return tile.row + first_row_; }
  SAMEBITS_DEVICE bool is_past_edge(const Tile& tile) const {
    return first_row(tile) >= end_row(tile);
  }
  SAMEBITS_DEVICE const CUtensorMap& out_map() const { return p_.out_map; }

  // Takes the next buffer for a chunk, or for a narrower one. send(buffer) has to start one store,
  // since the wait here counts them.
  template <int kCount, class Send>
  SAMEBITS_DEVICE void store_staged(const Pack<Out, kCount>& values, Send send) {
    std::byte* buffer = staging_ + buffer_offset_;
    buffer_offset_ += kChunkBytes;
    if (buffer_offset_ == kStagingBytes) buffer_offset_ = 0;
    cute::tma_store_wait<kStagingBytes / kChunkBytes - 1>();  // its last store has read this buffer
    __syncwarp();
    stage(buffer, values);
    send_staged([&] { send(buffer); });
  }

 private:
  static constexpr int kStagingBytes = Config::kTraits.staging_bytes_per_warp();
  static constexpr int kChunkBytes = Config::kTraits.chunk_bytes();
  static constexpr int kChunkPairs = Chunk<Config>::kSize / 2;

  SAMEBITS_DEVICE int end_row(const Tile& tile) const {
    return Config::Schedule::end_row(p_, tile);
  }

  // Places past the edges read the nearest value within them, and are never stored.
  template <class T>
  SAMEBITS_DEVICE void join(TileValues<Config>& chain, const Tile& tile) const {
    const T* item = static_cast<const T*>(p_.addend.data) + tile.inner * p_.inner.addend_stride +
                    tile.outer * p_.outer.addend_stride;
    const T* rows[2];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      rows[pair] =
          item + p_.addend.at(lesser(tile.row + first_row_ + pair_row(pair), end_row(tile) - 1), 0);
    }
    const int last = p_.addend.column_stride == 0 ? 0 : p_.n - 1;  // the stride is 0 or 1
#pragma unroll
    for (int i = 0; i < Config::kWidth / 2; ++i) {
      const T addend = rows[i / 2 % 2][lesser(tile.column + pair_column(i / 2) + i % 2, last)];
      chain[i] = arith::join_addend(chain[i], p_.alpha, p_.beta, arith::widen(addend));
    }
  }

  // The 16 bytes at `group` of a row, where TMA expects them in a box that is kColumns wide.
  template <int kColumns>
  SAMEBITS_DEVICE static cute::uint128_t& swizzled(std::byte* buffer, int row, int group) {
    constexpr int kGroups = kColumns * sizeof(Out) / 16;
    const int index = row * kGroups + group;
    return reinterpret_cast<cute::uint128_t*>(buffer)[index ^ (index >> 3 & (kGroups - 1))];
  }

  // Four pairs are four 8 x 8 matrices, down first, and each lane says where a row of one goes.
  template <int kCount>
  SAMEBITS_DEVICE void stage(std::byte* buffer, const Pack<Out, kCount>& chunk) const {
    if constexpr (Config::kTraits.can_stage_output()) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int pair = 0; pair < kCount / 2; pair += 4) {
        const auto* pairs = chunk.pairs + pair;
        if (p_.transposes) {
          cute::SM90_U16x8_STSM_T::copy(
              pairs[0].bits, pairs[1].bits, pairs[2].bits, pairs[3].bits,
              swizzled<kWarpRows>(buffer, pair * 4 + lane / 16 * 8 + lane % 8, lane / 8 % 2));
        } else {
          cute::SM90_U32x4_STSM_N::copy(
              pairs[0].bits, pairs[1].bits, pairs[2].bits, pairs[3].bits,
              swizzled<2 * kCount>(buffer, lane % 16, pair / 2 + lane / 16));
        }
      }
    }
  }

  // Once the warp has staged its chunks, one thread calls `sends`.
  template <class Sends>
  SAMEBITS_DEVICE static void send_staged(Sends sends) {
    cute::tma_store_fence();
    __syncwarp();
    if (threadIdx.x % 32 != 0) return;
    sends();
    cute::tma_store_arrive();
  }

  SAMEBITS_DEVICE void send(const std::byte* buffer, const Tile& tile, int index) const {
    const int row = tile.row + first_row_;
    const int column = tile.column + index * Config::kChunkColumns;
    cute::SM90_TMA_STORE_4D::copy(&p_.out_map, buffer, p_.transposes ? row : column,
                                  p_.transposes ? column : row, tile.inner, tile.outer);
  }

  SAMEBITS_DEVICE void store_from_registers(const Tile& tile, const Chunk<Config>& chunk,
                                            int index) const {
    const int row = tile.row + first_row_;
    const int column = tile.column + index * Config::kChunkColumns;
    Out* item = static_cast<Out*>(p_.out.data) + tile.inner * p_.inner.out_stride +
                tile.outer * p_.outer.out_stride;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + pair_row(half) >= end_row(tile)) continue;
      const int first = column + pair_column(0);
      const std::int64_t step =
          Config::kFormat == OperandFormat::kMxfp8Rows ? p_.out.column_stride : 1;
      Out* to = item + (row + pair_row(half)) * p_.out.row_stride + first * step;
#pragma unroll
      for (int pair = half; pair < kChunkPairs; pair += 2) {
        const int along = pair / 2 * 8;
        Pack<Out, 2>{{chunk.pairs[pair]}}.store(to + along * step, step, p_.n - first - along);
      }
    }
  }

  const WgmmaParams& p_;
  int first_row_;
  std::byte* own_rows_;
  std::byte* staging_;
  int buffer_offset_ = 0;
};

}  // namespace samebits::gpu
