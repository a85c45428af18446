#include "comm/collective.h"

#include <algorithm>

namespace samebits {
namespace {

constexpr int kPackBytes = 16;
// An outbox keeps this much for aligning the outputs that it holds.
constexpr int kPadding = kUnitBytes;

void plan_offer(Collective& call, const HeapHandle& heap, const Tuning& tuning) {
  const auto& x = call.x;
  call.is_aligned =
      is_aligned(x.data, kPackBytes) && x.bytes % kPackBytes == 0 && x.part_bytes % kPackBytes == 0;
  // One-shot in place would overwrite what it had lent.
  const bool is_one_shot = call.work == Collective::Work::kSum && !x.has_all;
  call.may_lend = heap.layout.tensor_bytes > 0 &&
                  x.part_bytes * (x.has_all ? heap.world_size : 1) >= tuning.lending_bytes &&
                  !is_one_shot && call.work != Collective::Work::kEncode;
  const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(x.data) -
                               reinterpret_cast<std::uintptr_t>(heap.blocks[heap.rank]);
  const bool is_in_heap = offset < static_cast<std::uint64_t>(heap.layout.block_bytes());
  if (call.may_lend && call.is_aligned && is_in_heap) call.lent_at = offset;
}

}  // namespace

bool can_fuse(const HeapHandle& heap, std::int64_t width, DType dtype) {
  // A quantized row and its scales are never longer than a plain one.
  return width > 0 && width % kFusedWidthMultiple == 0 && width <= kWidestFusedRow &&
         (heap.world_size + 1) * width * size_of(dtype) + kPadding <= heap.layout.outbox_bytes;
}

void plan_pieces(Collective& call, const HeapHandle& heap, const Tuning& tuning) {
  plan_offer(call, heap, tuning);
  const std::int64_t unit = call.x.unit_bytes;
  const std::int64_t offered = (call.x.has_all ? heap.world_size : 1) * unit;
  std::int64_t footprint = offered;
  for (const auto& output : call.outputs) {
    if (call.collects && output.has_all) footprint += output.unit_bytes;
  }
  const std::int64_t share = ceil_div(call.x.part_bytes, heap.layout.channels);
  const std::int64_t piece = call.norm == nullptr ? tuning.piece : tuning.piece_of_rows;
  const std::int64_t wanted = std::min(round_up(share, tuning.least_piece), piece) / unit;
  const std::int64_t most = (heap.layout.outbox_bytes - kPadding) / footprint;
  call.units = static_cast<int>(std::clamp<std::int64_t>(wanted, 1, most));
  call.pieces = ceil_div(call.x.part_bytes, call.units * unit);

  int used = static_cast<int>(call.units * offered);
  for (auto& output : call.outputs) {
    if (!call.collects || !output.has_all) continue;
    output.outbox_start = used;
    used += round_up(call.units * output.unit_bytes, kPackBytes);
  }
}

}  // namespace samebits
