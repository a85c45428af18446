// What the host and the wgmma kernel agree on, where each expert has its own rows.
#pragma once

#include "core/grouped_problem.h"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

inline constexpr std::array kGroupedWidths = {64, 128, 256};

constexpr std::span<const int> grouped_widths_of(OperandFormat format) {
  return std::span<const int>(kGroupedWidths).first(format == OperandFormat::kFp8 ? 2 : 3);
}

// A gated tile's every chunk has this many gates, and then what they multiply.
inline constexpr int kGatesInChunk = 32;

// A tensor map ends only where its tensor does, and an expert's rows end where the next one's
// begin. So a matrix is mapped as (column, row, the row at which to end, a constant). The second
// dimension has kFar rows, and a box starts so late in it that it runs off the end in time. There
// TMA reads zeros and writes nothing. The last dimension takes those kFar rows off the address
// again, modulo 2^64. A base address that far back would not do, since loads need it to be mapped.
struct ClippedBox {
  static constexpr int kFar = 1 << 30;

  int row;
  int end;

  // The rows from `first` on, without those from `end_row` on.
  SAMEBITS_HD ClippedBox(int first, int end_row) : row(kFar - (end_row - first)), end(end_row) {}
};

// The groups are the inner dimension of the batch. The maps that are clipped are the output's if
// the groups divide M, and the operands' if they divide K.
struct GroupedParams : WgmmaParams {
  // In place of the base's, which is 1 too, so that the kernel has no tree.
  static constexpr int shards = 1;  // NOLINT(readability-identifier-naming)

  Groups groups;
  // The rest is for groups that divide M. If `tokens` exist, the producers gather x themselves.
  Indices tokens;
  int token_count;
  const std::byte* x;
  int x_row_bytes;
  std::int64_t w_scale_bytes;  // from one group's to the next
};

template <class Half>
const void* grouped_kernel(const TileTraits& tile, bool gates);

}  // namespace samebits::gpu
