// The epilogue that sums over ranks: the top of the shard tree, when each rank has some shards.
//
// A finished tile goes to its owners' inboxes as it lies in the registers, a chunk in the shadow of
// each stage of the next tile. A round's flag follows its last chunk. The sum waits until that next
// tile has finished too, by when the peers have had a tile's time to arrive, and the accumulator's
// registers are free for what they sent.
#pragma once

#include "cuda/collective/block_team.cuh"
#include "cuda/collective/rank_sum.cuh"
#include "cuda/fused/peer_schedule.cuh"
#include "cuda/sm90/gemm/epilogue.cuh"

namespace samebits::gpu {

// A block's consumer warps as a channel's team.
class ConsumerTeam : public BlockTeam {
 public:
  SAMEBITS_DEVICE ConsumerTeam(const PeerParams& params, std::byte* shared)
      : BlockTeam(params.heap), p_(params), shared_(shared) {}

  SAMEBITS_DEVICE int size() const { return p_.tiling.consumers * kWarpgroupThreads; }

  template <class Make>
  SAMEBITS_DEVICE std::uint32_t from_leader(Make make) const {
    auto& made =
        *reinterpret_cast<std::uint32_t*>(shared_ + p_.shared.barrier_offset + kBarrierBytes);
    if (leads()) made = make();
    sync();
    return __shfl_sync(~0U, made, 0);
  }

  SAMEBITS_DEVICE void sync() const {
    __syncwarp();
    asm volatile("bar.sync 1, %0;" ::"r"(size()) : "memory");
  }

  SAMEBITS_DEVICE bool all(bool condition) const {
    int result = condition;
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.and.pred p, 1, %1, p; selp.s32 %0, 1, 0, p; "
        "}"
        : "+r"(result)
        : "r"(size())
        : "memory");
    return __shfl_sync(~0U, result, 0) != 0;
  }

 private:
  const PeerParams& p_;
  std::byte* shared_;
};

template <class Config>
class PeerEpilogue {
 public:
  SAMEBITS_DEVICE PeerEpilogue(const PeerParams& params, std::byte* shared, int warp)
      : p_(params),
        own_(params, shared, warp),
        warp_(warp),
        team_(params, shared),
        channel_(team_, params.heap, blockIdx.x) {}

  SAMEBITS_DEVICE void join_addend(TileValues<Config>& chain, const Tile& tile) const {
    own_.join_addend(chain, tile);
  }

  SAMEBITS_DEVICE void store(const Tile& tile, const Chunk<Config>& chunk, int index) const {
    if (!channel_.is_intact()) return;
    const auto vectors = arith::reinterpret<Vectors>(chunk);
    const bool is_shared = p_.tiles_per_round == 1;
    const int end = is_shared ? p_.heap.world_size : sent_ + 1;
#pragma unroll 1
    for (int step = sent_; step < end; ++step) {
      const int peer = owner_at(p_, step);
      if (is_shared && !wants(peer, tile, index)) continue;
      std::byte* to = channel_.inbox_of(peer) + p_.heap.rank * tile_bytes() + place(index);
      __builtin_assume(__isGlobal(to));
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors.of[i].store_aligned(to + i * kVectorBytes);
    }
  }

  SAMEBITS_DEVICE void store_last(const Tile& tile, const TileChunks<Config>& chunks) const {
#pragma unroll 1
    for (int i = 0; i < Config::kChunks; ++i) store(tile, chunk_at<Config>(chunks, i), i);
  }

  // All of the tile before the current one, if there was one, has been stored.
  SAMEBITS_DEVICE void end_stores(const Tile& tile) {
    if (++sent_ < p_.tiles_per_round || !channel_.is_intact()) return;
    channel_.arrive(p_.request, is_first_round_, 0);
    __syncwarp();
    sent_ = kArrived;
    row_ = tile.row;
    column_ = tile.column;
  }

  // No chain is running.
  SAMEBITS_DEVICE void between_tiles(bool has_rows = true, bool is_last = false) {
    if (sent_ != kArrived) return;
    sent_ = 0;
    is_first_round_ = false;
    channel_.await_all(p_.request, [](int, const Post&) {});
    if (is_last) team_.finish_meeting();
    if (!channel_.is_intact() || !has_rows) return;
#pragma unroll 1
    for (int index = 0; index < Config::kChunks; ++index) sum({row_, column_}, index);
  }

  // `has_rows` is false for a warp whose rows another block of a split has.
  SAMEBITS_DEVICE void finish(const Tile& last, bool has_rows) {
    end_stores(last);
    between_tiles(has_rows, true);
    own_.finish(last, has_rows);
    // The blocks share out the padding. One that gave up cannot know that any other did.
    const bool is_intact = channel_.is_intact();
    const std::int64_t first = is_intact ? p_.padding_start + blockIdx.x * team_.size() : 0;
    const int step = team_.size() * (is_intact ? gridDim.x : 1);
    const Out value = arith::narrow<Out>(is_intact ? 0.0F : NAN);
#pragma unroll 1
    for (std::int64_t i = first + threadIdx.x; i < p_.result_size; i += step) {
      static_cast<Out*>(p_.result)[i] = value;
    }
  }

 private:
  using Out = typename Config::Out;
  static constexpr int kVectors = sizeof(Chunk<Config>) / sizeof(uint4);
  static constexpr int kVectorBytes = kWarpSize * sizeof(uint4);  // of a warp
  static constexpr int kWarpBytes = Config::kChunks * kVectors * kVectorBytes;
  static constexpr int kArrived = -2;

  struct Vectors {
    Pack<Out> of[kVectors];
  };

  // The tiles of an inbox.
  struct Senders {
    const std::byte* first;
    int stride;

    SAMEBITS_DEVICE const std::byte* operator[](int rank) const { return first + rank * stride; }
  };

  SAMEBITS_DEVICE int tile_bytes() const {
    return p_.tiling.consumers * kConsumerWarps * kWarpBytes;
  }

  // Of this thread's first vector of a chunk, within a tile.
  SAMEBITS_DEVICE int place(int index) const {
    return warp_ * kWarpBytes + index * kVectors * kVectorBytes +
           threadIdx.x % kWarpSize * sizeof(uint4);
  }

  // Whether a rank may have any of this thread's values of a chunk.
  SAMEBITS_DEVICE bool wants(int rank, const Tile& tile, int index) const {
    const int row = tile.row + warp_ * kWarpRows + pair_row(0);
    const int column = tile.column + index * Config::kChunkColumns + pair_column(0);
    const int first = p_.transposes ? column : row;
    const int last = first + (p_.transposes ? Config::kChunkColumns - 7 : 8);
    const int start = rank * p_.rows_per_rank;
    return row < p_.m && column < p_.n &&
           (p_.sends_to_all || (last >= start && first < start + p_.rows_per_rank));
  }

  SAMEBITS_DEVICE void sum(const Tile& tile, int index) {
    const bool is_sent = p_.tiles_per_round > 1 || wants(p_.heap.rank, tile, index);
    if (!__any_sync(~0U, is_sent)) return;
    const Senders senders{channel_.inbox() + place(index), tile_bytes()};
    Vectors vectors;
#pragma unroll
    for (int first = 0; first < kVectors; first += kSummedPacks) {
      Pack<Out> sums[kSummedPacks];
      sum_of_ranks(sums,
                   RankPacks<Senders>{senders, p_.heap.world_size, first * kVectorBytes,
                                      kVectorBytes, is_sent ? kVectors * kVectorBytes : 0},
                   false);
#pragma unroll
      for (int i = 0; i < lesser(kVectors, kSummedPacks); ++i) vectors.of[first + i] = sums[i];
    }
    const auto chunk = arith::reinterpret<Chunk<Config>>(vectors);
    own_.is_staged() ? own_.store(tile, chunk, index) : store_own_rows(tile, chunk, index);
  }

  // TMA can leave out what lies past a rank's rows, but not what lies before them.
  SAMEBITS_DEVICE void store_own_rows(const Tile& tile, const Chunk<Config>& chunk,
                                      int index) const {
    const int column = tile.column + index * Config::kChunkColumns + pair_column(0);
    const unsigned stored = p_.end_stored - p_.first_stored;
    const auto is_own = [&](int row) {
      return static_cast<unsigned>(row - p_.first_stored) < stored;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + warp_ * kWarpRows + pair_row(half);
      if (p_.transposes ? row >= p_.m : !is_own(row)) continue;
      Out* to = static_cast<Out*>(p_.out.data) + p_.out.at(row, column);
      const auto* pairs = chunk.pairs + half;
      if (!p_.transposes) {
#pragma unroll
        for (int along = 0; along < Config::kChunkColumns; along += 8) {
          if (column + along < p_.n) Pack<Out, 2>{{pairs[along / 4]}}.store_aligned(to + along);
        }
        continue;
      }
#pragma unroll
      for (int along = 0; along < Config::kChunkColumns;
           along += 8, to += 8 * p_.out.column_stride) {
        if (is_own(column + along)) *to = pairs[along / 4].low();
        if (is_own(column + along + 1)) to[p_.out.column_stride] = pairs[along / 4].high();
      }
    }
  }

  const PeerParams& p_;
  Epilogue<Config> own_;
  int warp_;
  ConsumerTeam team_;
  Channel<ConsumerTeam> channel_;
  int sent_ = -1;  // tiles of the round
  bool is_first_round_ = true;
  int row_ = 0;  // of the tile that is to be summed
  int column_ = 0;
};

}  // namespace samebits::gpu
