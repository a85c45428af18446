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

  // TMA cannot follow indices, so the whole warp copies the stage's x, eight lanes to a row. It
  // waits for the copies, while the other producers start on the next stages.
  SAMEBITS_DEVICE void gather(const Tile& tile, int stage, std::byte* to) const {
    constexpr int kRowLanes = kBlockRowBytes / 16;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
    const int piece = lane() % kRowLanes;
    const int first_byte = stage * Config::kDepth * kBlockRowBytes + piece * 16;
    const int row_bytes = p_.shard_length * (kBlockRowBytes / Config::kBlockK);
    const int rows = tile.end - tile.row;
    const std::byte* from = p_.x + first_byte;
#pragma unroll 1
    for (int first = 0; first < rows; first += 32) {
      const int tokens = token_of(tile.row + lesser(first + lane(), rows - 1));
#pragma unroll
      for (int step = 0; step < 32; step += kRowsAtOnce) {
        const int within = step + lane() / kRowLanes;
        const int token = __shfl_sync(~0U, tokens, within);
        const std::byte* row = from + greater(token, 0) * p_.x_row_bytes;
#pragma unroll
        for (int block = 0; block < Config::kDepth; ++block) {
          const int left = row_bytes - first_byte - block * kBlockRowBytes;
          const int bytes = token < 0 ? 0 : lesser(greater(left, 0), 16);
          const int place = (block * p_.shared.x_rows + first + within) * kBlockRowBytes +
                            (piece ^ within % 8) * 16;
          start_copy(first + within < rows, to + place, row + block * kBlockRowBytes, bytes);
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
    __syncwarp();
  }

 private:
  // Or -1, for a row of zeros.
  SAMEBITS_DEVICE int token_of(int row) const {
    const std::int64_t token = p_.tokens.at(row);
    return token >= 0 && token < p_.token_count ? static_cast<int>(token) : -1;
  }

  // If it `happens`: that many bytes, and zeros for the rest of 16.
  SAMEBITS_DEVICE static void start_copy(bool happens, std::byte* to, const std::byte* from,
                                         int bytes) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
        "@p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" ::"r"(
            cute::cast_smem_ptr_to_uint(to)),
        "l"(from), "r"(bytes), "r"(static_cast<int>(happens))
        : "memory");
  }

  // The map's third dimension goes from the gates to what they multiply, and a box has both.
  SAMEBITS_DEVICE void load_gated_w(const Tile& tile, const StageCopy& stage) const {
    static_assert(Config::kChunkColumns == 2 * kGatesInChunk);
    const auto copy = this->w_copier(stage);
    const int own_rows = Config::kWidth >> (p_.tiling.cluster_m - 1);
#pragma unroll
    for (int block = 0; block < Config::kDepth; ++block) {
#pragma unroll
      for (int done = 0; done < Config::kWidth; done += Config::kChunkColumns) {
        if (done >= own_rows) break;
        const int row = this->w_first() + done;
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
