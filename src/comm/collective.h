// A collective as a back end gets it. Its tensors are cut into parts, one for each rank; a part
// into pieces, which are dealt to the channels; and a piece into units, which are rows or runs of
// bytes. None of that can change a bit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/heap_handle.h"
#include "comm/request.h"
#include "core/integer.h"
#include "core/row_problem.h"

namespace samebits {

// The unit where there are no rows.
inline constexpr int kUnitBytes = 64;
// The rows that Work::kNormalize takes are a multiple of the one wide, and at most the other.
inline constexpr int kFusedWidthMultiple = 8;
inline constexpr int kWidestFusedRow = 1 << 14;

struct Extent {
  std::int64_t start;  // in the tensor
  int bytes;           // of the piece
  int real_bytes;      // those that are not past the tensor's end
};

// A contiguous tensor, or none. It may end before its last part does.
template <class Byte>
struct Parts {
  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t bytes = 0;
  std::int64_t part_bytes = 0;
  int unit_bytes = 0;
  bool has_all = false;  // a part for each rank, or only this rank's
  int outbox_start = 0;  // of an output that is collected

  SAMEBITS_HD Extent extent(int rank, std::int64_t piece, int units) const {
    const int whole = units * unit_bytes;
    const std::int64_t within = piece * whole;
    const std::int64_t start = (has_all ? rank * part_bytes : 0) + within;
    const std::int64_t length = greater(lesser(part_bytes - within, whole), 0);
    return {start, static_cast<int>(length),
            static_cast<int>(greater(lesser(bytes - start, length), 0))};
  }
};

struct Collective {
  // What a rank makes of the pieces that it is offered.
  enum class Work : std::uint8_t {
    kCopy,         // each into its part of the output
    kSum,          // their tree
    kNormalize,    // that, through a RowProblem
    kEncode,       // it is offered none, and quantizes its own x with the largest of `scales`
    kAddIntegers,  // their sum, as 64-bit integers
  };
  enum Output { kData, kScale, kTotal, kOutputs };
  static constexpr std::uint64_t kNotLent = 0;

  // The same on every rank.
  Request request;
  Work work = Work::kCopy;
  bool widens = false;
  // Results go to the outbox, and each rank collects the outputs that have all parts.
  bool collects = false;
  // A rank whose x is in the heap may have its peers read it there.
  bool may_lend = false;
  // It comes straight after another kernel at which all ranks have met.
  bool follows_meeting = false;
  bool shares_scale = false;  // for kEncode: the largest of all ranks'
  int units = 1;              // of a piece
  std::int64_t pieces = 0;

  // This rank's own.
  Parts<const std::byte> x;
  Parts<std::byte> outputs[kOutputs];
  bool is_aligned = false;           // x can be read 16 bytes at a time, to its end
  std::uint64_t lent_at = kNotLent;  // where x is in this rank's block
  const float* scales = nullptr;
  std::int64_t scale_count = 0;
  // For kNormalize. It has no rows, and x is absent. With Sink::kStore, a summary is for the scale
  // that each row would have.
  const RowProblem* norm = nullptr;
};

// What a back end would like. It decides the speed alone, and is the same on every rank.
struct Tuning {
  std::int64_t least_piece;  // smaller is not worth another channel
  std::int64_t piece;
  std::int64_t piece_of_rows;
  std::int64_t one_shot_bytes;  // all ranks' together, up to which each sums everything
  std::int64_t lending_bytes;   // from which saving the copy is worth one more meeting
};

// The least outbox with which a group of this size can run anything.
constexpr std::int64_t least_outbox_bytes(int world_size) { return (world_size + 2) * kUnitBytes; }

// Whether Work::kNormalize can take rows of this width.
bool can_fuse(const HeapHandle& heap, std::int64_t width, DType dtype);

// Fills in the pieces, and how x is offered.
void plan_pieces(Collective& call, const HeapHandle& heap, const Tuning& tuning);

// The channels that have a piece. Even an empty call has one, to compare the requests.
inline int channels_for(const Collective& call, const HeapLayout& layout) {
  return static_cast<int>(greater(lesser(call.pieces, layout.channels), 1));
}

// The tree of `count` contiguous parts that follow one another, each of `elements`.
struct PartsProblem {
  void* out = nullptr;
  const void* parts = nullptr;
  DType dtype = DType::kFloat32;
  bool widens = false;
  std::int64_t count = 0;
  std::int64_t elements = 0;
};

inline constexpr int kPartLevels = 16;

}  // namespace samebits
