// A warpgroup that takes 64 rows of each held tile past the tiles that stream.
//
// With the held rows down and the streamed ones across, both sides are the same steps. The first
// matrices give the scores and the second the weights' gradients. The scores' gradients then weigh
// the first streamed matrix, and if keys are held the weights weigh the second.
#pragma once

#include "cuda/attention/backward/epilogue.cuh"
#include "cuda/sm90/attention/backward/shared.cuh"
#include "cuda/sm90/attention/products.cuh"

namespace samebits::gpu::attention::backward {

template <class Config, Side kSide>
class Consumer {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  SAMEBITS_DEVICE Consumer(const Params& params, Shared<kHeadSize>& shared, int warp)
      : p_(params.problem.forward), shared_(shared), warp_(warp) {}

  SAMEBITS_DEVICE void run() {
    unsigned entry = 0;
    for (unsigned number = 0;; ++number) {
      shared_.held_ring.wait_until_full(number);
      const Assignment& assignment = shared_.assignment(number);
      const int tiles = uniform(assignment.tiles);
      if (tiles == 0) return;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, ++entry) {
        shared_.ring.wait_until_full(entry);
#pragma unroll 1
        for (int first = 0; first < kTileKeys; first += kColumns) {
          advance({assignment.notes, shared_.ring.slot(entry), first}, tile > 0 || first > 0, [&] {
            if (tile + 1 == tiles && first + kColumns == kTileKeys)
              shared_.held_ring.release(number);
          });
        }
        shared_.ring.release(entry);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RoundedRow<T, kSide, 0, kResults, kHeadSize>(
            totals_, half, spoilage_of<kResults>(totals_, half), p_.scale())
            .add_to(assignment.destinations[held_row(half)], p_.head_size);
      }
    }
  }

 private:
  static constexpr int kResults = kSide == kKeys ? 2 : 1;
  // As many as the registers hold beside the results.
  static constexpr int kColumns = kTileKeys / kResults;
  using Values = float[kColumns / 2];
  using Rounded = std::uint32_t[kColumns / 4];

  // kColumns rows of a streamed tile.
  struct Piece {
    const TileNotes& held;
    unsigned slot;
    int first;
  };

  // Calls `has_read_held` once the held tile is no longer needed for this piece.
  template <class Callback>
  SAMEBITS_DEVICE void advance(const Piece& piece, bool resume, Callback has_read_held) {
    Values weights;
    Values gradients;
    cute::warpgroup_arrive();
    start_scores(weights, piece, 0);
    start_scores(gradients, piece, 1);
    cute::warpgroup_wait<1>();
    fence_registers(weights);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      weights[i] =
          arith::attention_power(weights[i], p_.rate, queries(piece).offsets[query(piece, i)]);
    }
    fence_registers(weights);

    cute::warpgroup_wait<0>();
    fence_registers(gradients);
    has_read_held();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      gradients[i] =
          arith::score_gradient(weights[i], gradients[i], queries(piece).means[query(piece, i)]);
    }
    if (unlikely(__any_sync(~0U, shared_.notes[piece.slot].needs_mask)))
      mask(weights, gradients, piece);

    Rounded factors[kResults];
#pragma unroll
    for (int i = 0; i < kResults; ++i) round(factors[i], i == 0 ? gradients : weights);
    fence_all(factors);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kResults; ++i) start_sums(i, factors[i], piece, resume);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_all(factors);
  }

  SAMEBITS_DEVICE int held_row(int half) const { return warp_ * kWarpRows + pair_row(half); }

  // The tiles of queries and of keys, and the rows of them that value i of a piece belongs to.
  SAMEBITS_DEVICE const TileNotes& queries(const Piece& piece) const {
    return kSide == kKeys ? shared_.notes[piece.slot] : piece.held;
  }
  SAMEBITS_DEVICE const TileNotes& keys(const Piece& piece) const {
    return kSide == kKeys ? piece.held : shared_.notes[piece.slot];
  }
  SAMEBITS_DEVICE int query(const Piece& piece, int i) const {
    return kSide == kKeys ? piece.first + column_of(i) : held_row(row_of(i));
  }
  SAMEBITS_DEVICE int key(const Piece& piece, int i) const {
    return kSide == kKeys ? held_row(row_of(i)) : piece.first + column_of(i);
  }

  SAMEBITS_DEVICE void mask(Values& weights, Values& gradients, const Piece& piece) const {
    const int first_key = keys(piece).first_key;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const KeySpan seen = queries(piece).seen[query(piece, i)];
      if (!seen.has(first_key + key(piece, i))) weights[i] = gradients[i] = 0.0F;
    }
    if constexpr (kSide == kQueries) spoil(gradients, piece);
  }

  SAMEBITS_DEVICE void spoil(Values& gradients, const Piece& piece) const {
    if (!unlikely(__any_sync(~0U, keys(piece).spoiled.any()))) return;
    const int first_key = keys(piece).first_key;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeySpan seen = queries(piece).seen[held_row(half)].within(first_key, kTileKeys);
      // One NaN in a row spoils all its chains.
      if (keys(piece).spoiled.any_of(seen)) gradients[2 * half] = NAN;
    }
    __syncwarp();
  }

  SAMEBITS_DEVICE static void round(Rounded& rounded, const Values& values) {
#pragma unroll
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      rounded[pair] = arith::narrow_pair<T>(values[2 * pair], values[2 * pair + 1]).bits;
    }
  }

  SAMEBITS_DEVICE void fence_all(Rounded (&factors)[kResults]) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      fence_registers(factors[i]);
      fence_registers(totals_[i]);
    }
  }

  SAMEBITS_DEVICE const std::byte* rows_of(const Piece& piece, int matrix) const {
    return shared_.streamed[piece.slot][matrix].bytes + piece.first * kBlockRowBytes;
  }

  SAMEBITS_DEVICE void start_scores(Values& scores, const Piece& piece, int matrix) const {
    const int first_row = warp_ / kConsumerWarps * kConsumerRows;
    start_dot_products<T, kHeadSize>(
        scores, shared_.held[matrix].bytes + first_row * kBlockRowBytes, rows_of(piece, matrix));
    cute::warpgroup_commit_batch();
  }

  SAMEBITS_DEVICE void start_sums(int matrix, Rounded& factors, const Piece& piece, bool resume) {
    start_weighted_sums<T>(totals_[matrix], factors, rows_of(piece, matrix), resume);
  }

  const AttentionProblem& p_;
  Shared<kHeadSize>& shared_;
  int warp_;
  float totals_[kResults][kHeadSize / 2] = {};
};

}  // namespace samebits::gpu::attention::backward
