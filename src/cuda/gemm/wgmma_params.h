// What the host and the wgmma kernel agree on.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/gemm_problem.h"
#include "core/integer.h"

namespace samebits::gpu {

// A consumer warpgroup computes 64 rows of a tile, and each of its warps 16.
inline constexpr int kConsumerRows = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kMaxConsumers = 2;
// Warps that take turns at filling a stage. One alone cannot issue copies as fast as narrow tiles
// use them up. A ring needs at least as many stages, or one could get a whole lap ahead.
inline constexpr int kProducers = 4;
// A block of K is one 128-byte row of the swizzled layout.
inline constexpr int kBlockK = 64;
inline constexpr int kBlockRowBytes = 128;
// The most blocks that share a tile's shards.
inline constexpr int kMaxSplit = 4;
inline constexpr int kMaxStages = 32;
inline constexpr int kBarrierBytes = 2 * kMaxStages * 8;

// The tile widths that are compiled, for an output of the inputs' type and for one of fp32.
inline constexpr std::array kWidths = {32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256};
inline constexpr std::array kFloatWidths = {32, 128};

// What follows from a tile's width.
struct TileTraits {
  int width;
  int out_bytes;

  // Blocks of K in a stage. Narrow tiles take two, or barriers would cost more than the products.
  SAMEBITS_HD constexpr int depth() const { return width <= 64 ? 2 : 1; }
  // Results leave the registers, and weights stored as [K, N] arrive, this many columns at a time.
  SAMEBITS_HD constexpr int chunk_columns() const { return lesser(width & -width, 64); }
  SAMEBITS_HD constexpr bool can_stage_output() const { return out_bytes == 2 && width >= 64; }
  // Sharing out the shards pays only where tiles are few, and so narrow.
  SAMEBITS_HD constexpr bool can_split() const { return out_bytes == 2 && width <= 160; }
  // How many levels of the shard tree fit in a consumer's registers, beside its accumulator.
  SAMEBITS_HD constexpr int register_levels() const {
    return lesser((200 - width / 2) / (level_bytes() / 4), 3);
  }
  // Those above wait in local memory. The driver reserves 1 KiB of that for each thread, and a
  // kernel that asked for more would stall the device while the reserve grew.
  SAMEBITS_HD constexpr int parked_levels() const { return lesser(768 / level_bytes(), 4); }
  SAMEBITS_HD constexpr int level_bytes() const { return width / 2 * out_bytes; }
  SAMEBITS_HD constexpr int max_shards() const {
    return 1 << (register_levels() + parked_levels());
  }
  // The consumers need more registers than an even split gives, and take the producers'.
  SAMEBITS_HD constexpr bool trades_registers() const { return width > 96; }
  // Each consumer warp has a few buffers of a chunk.
  SAMEBITS_HD constexpr int chunk_bytes() const { return kWarpRows * chunk_columns() * out_bytes; }
  SAMEBITS_HD constexpr int staging_buffers() const {
    return chunk_columns() == 64 ? 2 : lesser(width / chunk_columns(), 4);
  }
  SAMEBITS_HD constexpr int staging_bytes_per_warp() const {
    return staging_buffers() * chunk_bytes();
  }
};

// A cluster of blocks computes cluster_m x cluster_n neighbouring tiles. Each block loads a slice
// of the operands that it shares, and multicasts it. Or else it has one tile, and `split` blocks
// that each take a subtree of the shards.
struct Tiling {
  int consumers;
  int cluster_m;
  int cluster_n;
  int split;
  // The problem, in clusters' worth of tiles. They are walked in bands of `band` down, so that the
  // ones in flight share operands in L2.
  int down;
  int across;
  int band;
  int count;
  // No tile starts past these.
  int last_row;
  int last_column;
};

// A block's shared memory: the stages, then the output's staging buffers, a split's inboxes, then
// the barriers. A stage is its blocks of x, then its blocks of w.
struct SharedLayout {
  int stages;
  int x_rows;  // fewer than the tile has if M is small: what wgmma reads past them is never stored
  int stage_bytes;
  int loaded_bytes;  // of a stage
  int staging_offset;
  int inbox_offset;
  int barrier_offset;
};

// The kernel takes a batch of up to two dimensions.
struct BatchDimension {
  int size;
  bool moves_x;  // false where the operand is broadcast
  bool moves_w;
  std::int64_t out_stride;
  std::int64_t addend_stride;
};

struct WgmmaParams {
  // (K within the shard, row, shard, inner batch, outer batch). TMA fills what lies past a shard's
  // end with zeros, which a chain ignores. For weights stored as [K, N] the first two swap.
  CUtensorMap x_map;
  CUtensorMap w_map;
  // (column, row, inner batch, outer batch), if `staged`. If it `transposes`, the first two swap.
  CUtensorMap out_map;

  Tiling tiling;
  SharedLayout shared;
  int m;
  int n;
  int shards;  // of one block
  int stages_per_shard;
  int prefetched_stages;
  bool joins;  // see GemmProblem
  bool staged;
  bool transposes;  // the output: the operands were swapped
  bool streams_w;   // each weight is read once, so it need not stay in L2
  BatchDimension inner;
  BatchDimension outer;
  Matrix<void> out;
  Matrix<const void> addend;
  float alpha;
  float beta;
};

// Which of a weight's dimensions is contiguous: K for [N, K], N for [K, N].
enum class Major : std::uint8_t { kK, kN };

// The kernel for a width of kWidths, or of kFloatWidths if `float_out`.
template <class In, Major kMajor>
const void* wgmma_kernel(int width, bool float_out);

}  // namespace samebits::gpu
