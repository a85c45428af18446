// What the host and the wgmma kernel agree on, where that also sums over ranks.
#pragma once

#include "comm/heap_handle.h"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

// The tile widths that are compiled with this epilogue, for outputs as in widths_of.
inline constexpr std::array kPeerWidths = {32, 64, 128, 192, 256};
inline constexpr std::array kPeerFp8Widths = {32, 64, 128};
inline constexpr std::array kPeerMxfp8RowWidths = {32, 128, 256};
inline constexpr std::array kPeerMxfp8ColumnWidths = {32};

constexpr std::span<const int> peer_widths_of(OperandFormat format, bool float_out) {
  using Widths = std::span<const int>;
  if (format == OperandFormat::kMxfp8Columns) return kPeerMxfp8ColumnWidths;
  if (float_out) return Widths(kFloatWidths).last(1);
  if (format == OperandFormat::kPlain) return kPeerWidths;
  return format == OperandFormat::kFp8 ? kPeerFp8Widths : kPeerMxfp8RowWidths;
}

// A block runs a channel, and has the same rounds as that block of every other rank. Its inbox has
// a tile from each of them.
//
// A round is either one tile, which goes to every rank that has some of its rows; or a tile of each
// rank's rows, and then the tiling is of one rank's rows.
struct PeerParams : WgmmaParams {
  HeapHandle heap;
  Request request;
  int tiles_per_round;
  // These are the product's rows, which are the tiles' columns if it `transposes`.
  int rows_per_rank;
  bool sends_to_all;
  int first_stored;
  int end_stored;
  // The whole of this rank's output, and where its padding starts, in elements.
  void* result;
  std::int64_t result_size;
  std::int64_t padding_start;
};

// The kernel for one of peer_widths_of(kFormat, float_out), for weights stored as [N, K].
template <OperandFormat kFormat, class Half>
const void* peer_kernel(int width, bool float_out);

}  // namespace samebits::gpu
