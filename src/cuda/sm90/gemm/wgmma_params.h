// What the host and the wgmma kernel agree on.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <span>

#include "core/gemm_problem.h"
#include "core/integer.h"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu {

inline constexpr int kMaxConsumers = 2;
// Warps that take turns at filling a stage. One alone cannot issue copies as fast as narrow tiles
// use them up. A ring needs at least as many stages, or one could get a whole lap ahead.
inline constexpr int kProducers = 4;
// The most blocks that share a tile's shards.
inline constexpr int kMaxSplit = 4;
inline constexpr int kMaxStages = 32;
inline constexpr int kBarrierBytes = 2 * kMaxStages * 8;
// After the barriers, for the consumers of a fused epilogue to tell one another something.
inline constexpr int kEpilogueScratchBytes = 16;

// The format of the operands, and so how they get to the tensor cores.
enum class OperandFormat : std::uint8_t {
  kPlain,
  kFp8,
  kMxfp8Rows,     // swapped, so x is the weights: see WideningChain
  kMxfp8Columns,  // see WideningLoader
};

// Which dimension of the operands is contiguous.
enum class Major : std::uint8_t {
  kK,
  kN,   // of w, which is stored as [K, N]
  kMN,  // and x is stored as [K, M] too, as for a weight's gradient
};

// The tile widths that are compiled, for an output of 16 bits and for one of fp32.
inline constexpr std::array kWidths = {32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256};
inline constexpr std::array kFp8Widths = {32, 48, 64, 80, 96, 128};
inline constexpr std::array kMxfp8RowWidths = {16, 32, 64, 96, 128, 192, 256};
inline constexpr std::array kMxfp8ColumnWidths = {16, 32, 48};
inline constexpr std::array kFloatWidths = {32, 128};

constexpr std::span<const int> widths_of(OperandFormat format, bool float_out) {
  using Widths = std::span<const int>;
  if (float_out) return Widths(kFloatWidths).first(format == OperandFormat::kMxfp8Columns ? 1 : 2);
  if (format == OperandFormat::kPlain) return kWidths;
  if (format == OperandFormat::kFp8) return kFp8Widths;
  return format == OperandFormat::kMxfp8Rows ? Widths(kMxfp8RowWidths) : kMxfp8ColumnWidths;
}

// A weight's gradient is large, so it needs only the widest of those.
constexpr bool is_compiled(int width, Major major) {
  return major != Major::kMN || width % 128 == 0;
}

// What follows from a tile's width.
struct TileTraits {
  int width;
  int out_bytes;
  OperandFormat format = OperandFormat::kPlain;
  Major major = Major::kK;
  bool is_grouped = false;  // only the device knows which tiles there are

  // Whether the consumers need the scales.
  SAMEBITS_HD constexpr bool has_scales() const {
    return format == OperandFormat::kFp8 || format == OperandFormat::kMxfp8Rows;
  }
  SAMEBITS_HD constexpr int block_k() const { return format == OperandFormat::kFp8 ? 128 : 64; }
  SAMEBITS_HD constexpr int x_row_bytes() const {
    return format == OperandFormat::kMxfp8Rows ? 64 : kBlockRowBytes;
  }
  // Blocks of K in a stage. Narrow tiles take two, or barriers would cost more than the products.
  SAMEBITS_HD constexpr int depth() const {
    return width <= (format == OperandFormat::kMxfp8Columns ? 32 : 64) ? 2 : 1;
  }
  // Where they widen the weights, all warps that do not consume are needed.
  SAMEBITS_HD constexpr int producers(int consumers) const {
    return format == OperandFormat::kMxfp8Columns ? (kMaxConsumers + 1 - consumers) * kProducers
                                                  : kProducers;
  }
  // Results leave the registers, and weights stored as [K, N] arrive, this many columns at a time.
  SAMEBITS_HD constexpr int chunk_columns() const { return lesser(width & -width, 64); }
  SAMEBITS_HD constexpr bool can_stage_output() const { return out_bytes == 2 && width >= 64; }
  // The last tile's chunks take a warp's own rows of x as buffers, if those lie together, and are
  // long enough.
  SAMEBITS_HD constexpr bool stores_through_ring() const {
    return major != Major::kMN && x_row_bytes() == kBlockRowBytes && !is_grouped;
  }
  // Sharing out the shards pays only where tiles are few, and so narrow.
  SAMEBITS_HD constexpr bool can_split() const {
    return out_bytes == 2 && width <= 160 && !is_grouped;
  }
  // See Stagger. It gains nothing for other tiles.
  SAMEBITS_HD constexpr bool can_stagger() const {
    return format == OperandFormat::kPlain && width >= 128;
  }
  // A chain's accumulator, and an FP8 chain's parts and scales or an MXFP8 chain's widened weights.
  SAMEBITS_HD constexpr int chain_registers() const {
    const int others =
        format == OperandFormat::kFp8 ? depth() * (width / 2 + width / 8) : depth() * 24;
    return width / 2 + (has_scales() ? others : 0);
  }
  // How many levels of the shard tree fit in a consumer's registers, beside those.
  SAMEBITS_HD constexpr int register_levels() const {
    constexpr int kOthers = 32;  // addresses, counts and a chunk on its way out
    const int spare = consumer_registers() - kOthers - chain_registers();
    return greater(lesser(spare / (level_bytes() / 4), 3), 1);
  }
  // Those above are parked, in local memory. The driver reserves 1 KiB of that for each thread, and
  // a kernel that asked for more would stall the device while the reserve grew.
  SAMEBITS_HD constexpr int parked_levels() const { return lesser(768 / level_bytes(), 4); }
  SAMEBITS_HD constexpr int level_bytes() const { return width / 2 * out_bytes; }
  SAMEBITS_HD constexpr int max_shards() const {
    return 1 << (register_levels() + parked_levels());
  }
  // The consumers need more registers than an even split gives, and take the producers'.
  SAMEBITS_HD constexpr bool trades_registers() const {
    return format == OperandFormat::kMxfp8Rows || chain_registers() > 48;
  }
  SAMEBITS_HD constexpr int producer_registers() const {
    return has_scales() || is_grouped ? 40 : 24;
  }
  SAMEBITS_HD constexpr int consumer_registers() const {
    return has_scales() || is_grouped ? 232 : 240;
  }
  // Each consumer warp has a few buffers of a chunk. Scales take the room of one, and a parked
  // level needs a whole tile's.
  SAMEBITS_HD constexpr int chunk_bytes() const { return kWarpRows * chunk_columns() * out_bytes; }
  SAMEBITS_HD constexpr int staging_buffers() const {
    if (parks_in_staging()) return width / chunk_columns();
    return chunk_columns() == 64 ? (has_scales() ? 1 : 2) : lesser(width / chunk_columns(), 4);
  }
  // With one more level there, eight shards need no local memory; see ParkedSubtrees.
  SAMEBITS_HD constexpr bool parks_in_staging() const {
    return format == OperandFormat::kPlain && can_stage_output() && register_levels() == 2;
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

// A block's shared memory: the stages, then the output's staging buffers, a split's inboxes, the
// scales, then the barriers. A stage is its blocks of x, then its blocks of w.
struct SharedLayout {
  int stages;
  int x_rows;  // fewer than the tile has if M is small: what wgmma reads past them is never stored
  int stage_bytes;
  int loaded_bytes;  // of a stage
  int staging_offset;
  int inbox_offset;
  // The scales are rings, with a slot for each 128 of K. Each row has one of words, and an FP8
  // tile's columns share one.
  int scale_slots;
  int row_scale_offset;
  int row_scale_bytes;  // from one row's ring to the next
  int column_scale_offset;
  int column_scale_bytes;  // of a slot
  int barrier_offset;
};

// When an FP8 product's scales apply.
enum class Scaling : std::uint8_t {
  kAtEnd,     // to a shard's sum
  kByPanel,   // to each chain, with one for each panel_columns
  kByColumn,  // to each chain
};

// Tiles start at multiples of this, so that no panel lies in two blocks.
SAMEBITS_HD constexpr int panel_columns(int width) { return lesser(width & -width, kBandRows); }

// The words in a slot of an FP8 tile's columns.
SAMEBITS_HD constexpr int column_words(int width, Scaling scaling) {
  return scaling == Scaling::kByPanel ? round_up(width / panel_columns(width), 4) : width;
}

// The slots of a row's scales that one copy fills, if they lie side by side.
inline constexpr int kScalesAtOnce = 4;

// Scales, with their strides in bytes. For kMxfp8Rows a group is four scales, so that with any
// format that has_scales it is a word for 128 of K.
struct TileScales {
  const std::byte* data;
  int row_stride;
  int group_stride;
  int row_shift;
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
  // end with zeros, which a chain ignores. The first two swap unless K is contiguous.
  CUtensorMap x_map;
  CUtensorMap w_map;
  // (column, row, inner batch, outer batch), if `staged`. If it `transposes`, the first two swap.
  CUtensorMap out_map;

  Tiling tiling;
  SharedLayout shared;
  int m;
  int n;
  int shards;  // of one block
  int shard_length;
  int stages_per_shard;
  int blocks_per_shard;
  int prefetched_stages;
  int lead;    // see Stagger
  bool joins;  // see GemmProblem
  bool staged;
  bool transposes;       // the output: the operands were swapped
  bool streams_weights;  // each weight is read once, so it need not stay in L2
  BatchDimension inner;
  BatchDimension outer;
  Matrix<const void> weights;  // for kMxfp8Columns
  Matrix<void> out;
  Matrix<const void> addend;
  float alpha;
  float beta;
  Scaling scaling;
  bool copies_scales_at_once;  // x's
  TileScales x_scales;
  TileScales w_scales;
};

// The kernel for one of widths_of(kFormat, float_out). Half is the 16-bit type of a plain product's
// operands, and of any product's output and addend that are not fp32.
template <OperandFormat kFormat, class Half, Major kMajor = Major::kK>
const void* wgmma_kernel(int width, bool float_out);

}  // namespace samebits::gpu
