// Every collective over the heap, once for both devices. For each of a channel's pieces, a rank
//
//   offers    x's piece in its outbox, unless it has lent x itself;
//   meets     its peers;
//   collects  their results of the piece before, if all are to have them;
//   combines  what they have offered, into its output or its other outbox.
//
// Ranks only ever read a peer's data, and each byte once. A last meeting is for the last results,
// or for a lender to know that its peers have finished reading.
//
// Beside what channel.h asks of it, a Team has
//
//   inbound()                     memory that all of it sees
//   copy(count, longest, which)   makes the copies which(0) to which(count - 1)
//   fill_with_nan(to, bytes, dtype)
//   finish_meeting()              called once no peer waits for anything more of this team
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/channel.h"
#include "comm/collective.h"

namespace samebits {

struct Inbound {
  // Where each rank's piece for this one is, aligned to 16 bytes. Only its real bytes are there.
  const std::byte* sources[kMaxWorldSize];
  std::uint64_t notes[kMaxWorldSize];
};

struct Copy {
  std::byte* to;
  const std::byte* from;
  int bytes;
};

// Byte `index` of a run of NaNs: all ones but the sign, if there is one.
SAMEBITS_HD std::byte nan_byte(std::int64_t index, DType dtype) {
  const bool has_sign = dtype != DType::kFloat8E8M0 && (index + 1) % size_of(dtype) == 0;
  return static_cast<std::byte>(has_sign ? 0x7F : 0xFF);
}

// What a team has to combine.
struct Piece {
  const Collective& call;
  const Inbound& inbound;
  int rank;
  int world_size;
  std::int64_t index;
  std::byte* outbox;

  template <class Byte>
  SAMEBITS_HD Extent of(const Parts<Byte>& tensor) const {
    return tensor.extent(rank, index, call.units);
  }

  // Where this rank's result goes.
  SAMEBITS_HD std::byte* target(Collective::Output which) const {
    const auto& output = call.outputs[which];
    return output.has_all ? outbox + output.outbox_start : output.data + of(output).start;
  }

  // For Work::kCopy.
  SAMEBITS_HD Copy copy_from(int peer) const {
    const auto& output = call.outputs[Collective::kData];
    const Extent extent = output.extent(peer, index, call.units);
    std::byte* to = output.data + lesser(extent.start, output.bytes);
    return {to, inbound.sources[peer], to == inbound.sources[peer] ? 0 : extent.real_bytes};
  }

  // For Work::kEncode, where a note is the bits of a rank's scale. Those order as the scales do.
  SAMEBITS_HD std::uint32_t scale_bits() const {
    std::uint64_t bits = inbound.notes[rank];
    for (int peer = 0; call.shares_scale && peer < world_size; ++peer) {
      bits = greater(bits, inbound.notes[peer]);
    }
    return static_cast<std::uint32_t>(bits);
  }
};

template <class Team>
class Exchange {
 public:
  // Takes channel `index` of the `channels` that the call is spread over.
  SAMEBITS_HD Exchange(const Team& team, const HeapHandle& heap, const Collective& call, int index,
                       int channels)
      : team_(team),
        heap_(heap),
        call_(call),
        first_(index),
        stride_(channels),
        channel_(team, heap, index) {}

  // Calls combine(piece) for each piece.
  template <class Combine>
  SAMEBITS_HD void run(std::uint64_t note, Combine combine) {
    bool is_lent = false;
    for (std::int64_t piece = first_; channel_.is_intact(); piece += stride_) {
      const bool is_first = piece == first_;
      const bool exists = piece < call_.pieces;
      if (exists) offer(piece);
      channel_.meet(call_.request, is_first, note, [&](int peer, const Post& post) {
        if (is_first) team_.inbound().notes[peer] = has_notes() ? post.note : 0;
        if (exists) team_.inbound().sources[peer] = source(peer, piece);
      });
      if (!exists && is_lent && channel_.is_intact()) channel_.confirm();
      if (!channel_.is_intact()) break;
      if (is_first) is_lent = has_lender();
      const bool is_last =
          !exists || (piece + stride_ >= call_.pieces && !call_.collects && !is_lent);
      if (is_last) team_.finish_meeting();
      if (call_.collects && !is_first) collect(piece - stride_);
      if (exists) {
        combine(
            Piece{call_, team_.inbound(), heap_.rank, heap_.world_size, piece, channel_.outbox()});
      }
      if (is_last) return;
    }
    poison();
  }

 private:
  SAMEBITS_HD bool has_notes() const {
    return call_.may_lend || call_.work == Collective::Work::kEncode;
  }

  SAMEBITS_HD bool lends(int peer) const {
    return call_.may_lend && team_.inbound().notes[peer] != Collective::kNotLent;
  }

  SAMEBITS_HD bool has_lender() const {
    bool found = false;
    SAMEBITS_NO_UNROLL
    for (int peer = 0; call_.may_lend && peer < heap_.world_size; ++peer) found |= lends(peer);
    return found;
  }

  // Of the piece for `reader` in an outbox.
  SAMEBITS_HD int offer_start(int reader) const {
    return call_.x.has_all ? reader * call_.units * call_.x.unit_bytes : 0;
  }

  SAMEBITS_HD void offer(std::int64_t piece) const {
    if (call_.lent_at != Collective::kNotLent || call_.work == Collective::Work::kEncode) return;
    const auto& x = call_.x;
    std::byte* outbox = channel_.outbox();
    team_.copy(x.has_all ? heap_.world_size : 1, call_.units * x.unit_bytes, [&](int reader) {
      const Extent extent = x.extent(reader, piece, call_.units);
      const bool stays = x.has_all && reader == heap_.rank && call_.is_aligned;
      return Copy{outbox + offer_start(reader), x.data + lesser(extent.start, x.bytes),
                  stays ? 0 : extent.real_bytes};
    });
  }

  SAMEBITS_HD const std::byte* source(int peer, std::int64_t piece) const {
    const std::int64_t start = call_.x.extent(heap_.rank, piece, call_.units).start;
    if (peer == heap_.rank && call_.is_aligned) return call_.x.data + lesser(start, call_.x.bytes);
    if (lends(peer)) return heap_.blocks[peer] + team_.inbound().notes[peer] + start;
    return channel_.offered_by(peer) + offer_start(heap_.rank);
  }

  SAMEBITS_HD void collect(std::int64_t piece) const {
    SAMEBITS_NO_UNROLL
    for (const auto& output : call_.outputs) {
      if (!output.has_all) continue;
      team_.copy(heap_.world_size, call_.units * output.unit_bytes, [&](int peer) {
        const Extent extent = output.extent(peer, piece, call_.units);
        return Copy{output.data + lesser(extent.start, output.bytes),
                    channel_.offered_by(peer) + output.outbox_start, extent.real_bytes};
      });
    }
  }

  // All of this channel's pieces, those that were finished included.
  SAMEBITS_HD void poison() const {
    SAMEBITS_NO_UNROLL
    for (const auto& output : call_.outputs) {
      SAMEBITS_NO_UNROLL
      for (int part = 0; part < (output.has_all ? heap_.world_size : 1); ++part) {
        SAMEBITS_NO_UNROLL
        for (std::int64_t piece = first_; piece < call_.pieces; piece += stride_) {
          const Extent extent = output.extent(part, piece, call_.units);
          if (extent.real_bytes == 0) break;
          team_.fill_with_nan(output.data + extent.start, extent.real_bytes, output.dtype);
        }
      }
    }
  }

  const Team& team_;
  const HeapHandle& heap_;
  const Collective& call_;
  int first_;
  int stride_;
  Channel<Team> channel_;
};

}  // namespace samebits
