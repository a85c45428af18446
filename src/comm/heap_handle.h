// The symmetric heap as a kernel sees it. Each rank owns an equal block, and a place in a peer's
// block is that peer's base plus the local offset.
//
// A block is divided into channels. Channel c of each rank talks only to channel c of the others,
// so the thread blocks of a kernel never wait for one another.
//
//   block:  header | flags of each channel | two outboxes for each channel | tensors
#pragma once

#include <cstddef>
#include <cstdint>

#include "arith/portable.h"
#include "comm/fault.h"
#include "core/integer.h"

namespace samebits {

inline constexpr std::int64_t kHeapAlignment = 256;

struct alignas(64) BlockHeader {
  Fault fault;  // the first that any channel met
  // While they join, each rank reads the first and writes it back to its own place in the second.
  std::uint32_t challenge;
  std::uint32_t answers[kMaxWorldSize];
};

// What a peer writes to a rank in a round.
struct alignas(64) Post {
  std::uint64_t flag;
  // These two only in a call's first round.
  std::uint64_t note;
  Request request;
};

struct ChannelFlags {
  // Twice the rounds that this rank has run, and one more while a kernel has the channel. It lives
  // here, not in an argument, so that graphs replay.
  std::uint32_t turn;
  Post posts[2][kMaxWorldSize];  // [round is odd][sender]
};

// The same on every rank.
struct HeapLayout {
  int channels = 1;
  // The most ranks that have one GPU, and the fewest multiprocessors that this leaves to one.
  int sharers = 1;
  int multiprocessors = 0;
  // Whether the ranks are more than the CPU cores that they may run on between them.
  bool is_oversubscribed = false;
  std::int64_t outbox_bytes = 0;
  std::int64_t tensor_bytes = 0;

  SAMEBITS_HD constexpr std::int64_t outboxes_start() const {
    return round_up<std::int64_t>(sizeof(BlockHeader) + channels * sizeof(ChannelFlags),
                                  kHeapAlignment);
  }
  SAMEBITS_HD constexpr std::int64_t tensors_start() const {
    return round_up(outboxes_start() + 2 * channels * outbox_bytes, kHeapAlignment);
  }
  SAMEBITS_HD constexpr std::int64_t block_bytes() const { return tensors_start() + tensor_bytes; }
};

// What a rank hands its kernel.
struct HeapHandle {
  std::byte* blocks[kMaxWorldSize] = {};
  HeapLayout layout;
  int rank = 0;
  int world_size = 0;
  std::int64_t timeout_ns = 0;
  Status* status = nullptr;

  SAMEBITS_HD BlockHeader& header(int owner) const {
    return *reinterpret_cast<BlockHeader*>(blocks[owner]);
  }
  SAMEBITS_HD BlockHeader& header() const { return header(rank); }

  SAMEBITS_HD ChannelFlags& flags(int owner, int channel) const {
    return reinterpret_cast<ChannelFlags*>(blocks[owner] + sizeof(BlockHeader))[channel];
  }

  SAMEBITS_HD std::byte* outbox(int owner, int channel, std::uint32_t round) const {
    return blocks[owner] + layout.outboxes_start() +
           (2 * channel + static_cast<int>(round % 2)) * layout.outbox_bytes;
  }
};

}  // namespace samebits
