// The producer's side of a grouped product; see Loader.
#pragma once

#include "cuda/sm90/gemm/loader.cuh"
#include "cuda/sm90/grouped/schedule.cuh"

namespace samebits::gpu {

template <class Config>
class RowGroupLoader : public Loader<Config> {
 public:
  SAMEBITS_DEVICE RowGroupLoader(const GroupedParams& params,
                                 const typename Config::Schedule& schedule)
      : Loader<Config>(params, schedule), p_(params) {}

  SAMEBITS_DEVICE bool gathers() const { return p_.tokens.exists(); }

  SAMEBITS_DEVICE void load(const Tile& tile, int, int stage, std::byte* to,
                            std::uint64_t* barrier) const {
    const StageCopy copy{0, stage * Config::kDepth * Config::kBlockK, to, barrier};
    if constexpr (Config::kGates) {
      load_gated_w(tile, copy);
    } else {
      this->load_w(tile, copy);
    }
    if (!gathers()) this->load_x(tile, copy);
  }

  // Lane i has the tokens of a tile's rows i, i + 32 and so on, or -1 for a row of zeros.
  struct Tokens {
    int of[kMaxConsumers * kConsumerRows / 32];
  };

  SAMEBITS_DEVICE Tokens tokens_of(const Tile& tile) const {
    Tokens tokens;
    int row = tile.row + lane();
#pragma unroll
    for (int& own : tokens.of) {
      const std::int64_t token = row < tile.end ? p_.tokens.at(row) : -1;
      own = token >= 0 && token < p_.token_count ? static_cast<int>(token) : -1;
      row += 32;
    }
    return tokens;
  }

  // TMA cannot follow indices, so the whole warp copies the stage's x, eight lanes to a row. It
  // waits for the copies, while the other producers start on the next stages. A stage is late if
  // this takes much more than four instructions a copy.
  SAMEBITS_DEVICE void gather(const Tile& tile, const Tokens& tokens, int stage,
                              std::byte* to) const {
    constexpr int kRowLanes = kBlockRowBytes / 16;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
    const int piece = lane() % kRowLanes;
    const int own_row = lane() / kRowLanes;
    const int first_byte = stage * Config::kDepth * kBlockRowBytes + piece * 16;
    const int bytes_left = p_.shard_length * (kBlockRowBytes / Config::kBlockK) - first_byte;
    const std::byte* from = p_.x + first_byte;
    const std::uint32_t start = cute::cast_smem_ptr_to_uint(to) + own_row * kBlockRowBytes;
#pragma unroll
    for (int first = 0; first < kMaxConsumers * kConsumerRows; first += kRowsAtOnce) {
      if (first % kWarpRows == 0 && first >= tile.end - tile.row) break;
      const int token = __shfl_sync(~0U, tokens.of[first / 32], first % 32 + own_row);
      const std::byte* row = from + std::int64_t{token} * p_.x_row_bytes;
      const std::uint32_t place = start + (piece ^ (first % 8 + own_row)) * 16;
#pragma unroll
      for (int block = 0; block < Config::kDepth; ++block) {
        start_copy(place + (block * p_.shared.x_rows + first) * kBlockRowBytes,
                   row + block * kBlockRowBytes, token >= 0 && block * kBlockRowBytes < bytes_left);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
    __syncwarp();
  }

 private:
  // Of 16 bytes, or of zeros. It has L2 fetch the next stage's too.
  SAMEBITS_DEVICE static void start_copy(std::uint32_t to, const std::byte* from, bool exists) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(to),
        "l"(from), "r"(static_cast<int>(exists))
        : "memory");
  }

  // The map's third dimension goes from the gates to what they multiply, and a box has both.
  SAMEBITS_DEVICE void load_gated_w(const Tile& tile, const StageCopy& stage) const {
    static_assert(Config::kChunkColumns == 2 * kGatesInChunk);
    const auto copy = this->w_copier(stage);
#pragma unroll
    for (int block = 0; block < Config::kDepth; ++block) {
#pragma unroll
      for (int row = 0; row < Config::kWidth; row += Config::kChunkColumns) {
        copy(p_.w_map, this->w_offset(block) + row * kBlockRowBytes,
             stage.k + block * Config::kBlockK, tile.column + row / 2,
             p_.inner.moves_w ? tile.inner : 0, 0);
      }
    }
  }

  const GroupedParams& p_;
};

template <class Config>
class DepthGroupLoader : public Loader<Config> {
 public:
  using Loader<Config>::Loader;

  SAMEBITS_DEVICE void load(const Tile& tile, int, int stage, std::byte* to,
                            std::uint64_t* barrier) const {
    constexpr int kDepth = DepthGroupSchedule::kStageDepth;
    static_assert(kDepth == Config::kBlockK && Config::kDepth == 1);
    const ClippedBox box(tile.first + stage * kDepth, tile.end);
    const StageCopy copy{box.end, box.row, to, barrier};
    Tile mapped = tile;  // the constant stands where the batch's item would
    mapped.inner = ClippedBox::kFar;
    this->load_w(mapped, copy);
    this->load_x(mapped, copy);
  }
};

}  // namespace samebits::gpu
