// The symmetric heap as a kernel sees it. Each rank owns an equal block, and a place in a peer's
// block is that peer's base plus the local offset.
//
// A block is divided into channels. Channel c of each rank talks only to channel c of the others,
// so the thread blocks of a kernel never wait for one another.
//
//   block:    flags of each channel | inboxes of each channel
//   inboxes:  [round is odd][sender][slot_bytes]
#pragma once

#include <cstddef>
#include <cstdint>

#include "arith/portable.h"
#include "samebits/group.h"

namespace samebits {

struct alignas(256) ChannelFlags {
  // The last round for which each peer has filled this rank's inbox.
  std::uint64_t arrived[kMaxWorldSize];
  // The rounds that this rank has run. It lives here, not in an argument, so that graphs replay.
  std::uint64_t rounds;
  // Whether this rank gave up on a round. Its peers are out of step from then on.
  bool broken;
};

struct HeapLayout {
  int channels = 0;
  std::int64_t slot_bytes = 0;

  SAMEBITS_HD std::int64_t flag_bytes() const {
    return channels * std::int64_t{sizeof(ChannelFlags)};
  }
  SAMEBITS_HD std::int64_t block_bytes(int world_size) const {
    return flag_bytes() + slot_bytes * 2 * world_size * channels;
  }
};

// What a rank hands its kernel.
struct HeapHandle {
  std::byte* blocks[kMaxWorldSize] = {};
  HeapLayout layout;
  int rank = 0;
  int world_size = 0;
  std::int64_t timeout_ns = 0;
  int* status = nullptr;  // 0, or late_status of a peer; it stays set
};

SAMEBITS_HD int late_status(int peer) { return peer + 1; }
SAMEBITS_HD int late_peer(int status) { return status - 1; }

class Channel {
 public:
  SAMEBITS_HD Channel(const HeapHandle& heap, int index) : heap_(heap), index_(index) {}

  SAMEBITS_HD ChannelFlags& flags(int owner) const {
    return reinterpret_cast<ChannelFlags*>(heap_.blocks[owner])[index_];
  }

  SAMEBITS_HD std::byte* inbox(int owner, std::uint64_t round, int sender) const {
    const int slot = (index_ * 2 + static_cast<int>(round % 2)) * heap_.world_size + sender;
    return heap_.blocks[owner] + heap_.layout.flag_bytes() + slot * heap_.layout.slot_bytes;
  }

 private:
  const HeapHandle& heap_;
  int index_;
};

}  // namespace samebits
