// Reduce-scatter and all-gather over the heap, once for both devices.
//
// In a round, each rank writes a piece into every peer's inbox, raises its flag there, waits for
// every peer's flag, and reads its own inboxes. Each byte crosses between ranks once.
//
// Two sets of inboxes are enough. A peer raises its flag for round r only after it has read round
// r - 1, so whoever has seen all of round r's flags may overwrite that set for round r + 1.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/heap_layout.h"
#include "core/integer.h"

namespace samebits {

struct Collective {
  enum class Kind : std::uint8_t { kReduceScatter, kAllGather };

  Kind kind = Kind::kReduceScatter;
  DType dtype = DType::kFloat32;
  const std::byte* x = nullptr;
  std::byte* out = nullptr;
  std::int64_t x_bytes = 0;
  // What one rank sends another. Where x falls short of it, zeros are sent.
  std::int64_t part_bytes = 0;
};

// Pieces start at multiples of this, so that they keep their tensor's alignment.
inline constexpr std::int64_t kPieceAlignment = 128;

// Byte `index` of a run of NaNs: all ones but the sign.
SAMEBITS_HD std::byte nan_byte(std::int64_t index, std::int64_t element_bytes) {
  return static_cast<std::byte>(index % element_bytes == element_bytes - 1 ? 0x7F : 0xFF);
}

// Runs channel `index`'s share of a call that is spread over `channels`. All of `team` calls it:
// one thread on the CPU, a thread block on the GPU.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Team>
SAMEBITS_HD void exchange(const Team& team, const HeapHandle& heap, const Collective& call,
                          int index, int channels) {
  const Channel channel(heap, index);
  const bool scatters = call.kind == Collective::Kind::kReduceScatter;
  const std::int64_t share = round_up(ceil_div(call.part_bytes, channels), kPieceAlignment);
  const std::int64_t end = lesser(call.part_bytes, (index + 1) * share);
  ChannelFlags& own = channel.flags(heap.rank);
  std::uint64_t round = own.rounds;
  bool intact = !own.broken;

  for (std::int64_t start = index * share; start < end; start += heap.layout.slot_bytes) {
    const std::int64_t bytes = lesser(heap.layout.slot_bytes, end - start);
    if (intact) {
      ++round;
      // Ranks start on different peers, so that no link carries everybody's first piece.
      for (int turn = 1; turn <= heap.world_size; ++turn) {
        const int peer = (heap.rank + turn) % heap.world_size;
        const std::int64_t from =
            lesser((scatters ? peer * call.part_bytes : 0) + start, call.x_bytes);
        team.copy(channel.inbox(peer, round, heap.rank), call.x + from,
                  lesser(bytes, call.x_bytes - from), bytes);
      }
      intact = team.meet(channel, round);
      if (team.leads()) {
        own.rounds = round;
        own.broken = !intact;
      }
    }
    for (int peer = 0; peer < (scatters ? 1 : heap.world_size); ++peer) {
      std::byte* to = call.out + peer * call.part_bytes + start;
      std::byte* inbox = channel.inbox(heap.rank, round, peer);
      if (!intact) {
        team.fill_with_nan(to, bytes, call.dtype);
      } else if (scatters) {
        team.reduce(to, inbox, bytes, call.dtype);
      } else {
        team.copy(to, inbox, bytes, bytes);
      }
    }
  }
}

}  // namespace samebits
