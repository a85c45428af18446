// What the host and the row kernels agree on.
#pragma once

#include "core/row_problem.h"

namespace samebits {
struct RowGradientProblem;
}

namespace samebits::gpu {

inline constexpr int kPackColumns = 8;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxTeamWarps = 256;
inline constexpr int kMaxRowThreads = 1024;
// Where a block has several rows, its warps times the threads of a row are at most this.
inline constexpr int kMaxBandPartials = 512;

// The packs that a thread holds. More of them keep more bytes in flight for the same registers, and
// fewer finish a lone row sooner.
inline constexpr int kFewPacks = 2;
inline constexpr int kUsualPacks = 4;
inline constexpr int kManyPacks = 8;

// Of a dense gradient's kernel. An expert's activation has short rows, which single packs fill
// with fewer idle lanes.
constexpr int gradient_packs(bool is_activation) { return is_activation ? 1 : kFewPacks; }

// blockDim.x threads of each of `blocks` blocks share a row, and a block has blockDim.y rows.
// blockDim.x is a power of two from kUsualPacks up to the warp, or else a multiple of the warp, and
// then blockDim.y is 1. With several spans, the team's size is a power of two.
struct TeamShape {
  int blocks = 1;
  int spans = 1;
  // If not, a reduction is of one block's columns.
  bool clustered = false;
  // If not 0, each matrix has this many bands, and a block's rows are those of one.
  int bands = 0;
  // The last rows first. One pass then starts with what the one before it left in L2.
  bool backward = false;

  // A reduction joins this many partial results for each row: one from each warp, or part of one.
  SAMEBITS_HD int partials(int threads) const {
    return (threads + kWarpSize - 1) / kWarpSize * (clustered ? blocks : 1);
  }
};

// The teams that a kernel can form. The fewer they are, the less of its time goes to finding a
// thread's place.
enum class Reach : std::uint8_t {
  kOneBlock,  // whole warps of one block, which has no other row
  kOneSpan,
  kSpans,
};

// See Team. Every operation has a dense kernel with kUsualPacks for one span, and one for anything
// else, with kUsualPacks for sums and softmaxes and otherwise with kFewPacks. For dense 16-bit
// rows, softmaxes have one with kManyPacks too, and RMSNorms one of each reach that they can use.
struct TeamKind {
  int packs;
  bool dense;
  Reach reach;
};

// Each takes (RowProblem, TeamShape), and shared memory for two sets of each row's partials.
const void* activation_kernel(const RowProblem& problem, TeamKind team);
const void* affine_norm_kernel(const RowProblem& problem, TeamKind team);
const void* conversion_kernel(const RowProblem& problem, TeamKind team);
const void* norm_kernel(const RowProblem& problem, TeamKind team);
const void* reduction_kernel(const RowProblem& problem, TeamKind team);
const void* softmax_kernel(const RowProblem& problem, TeamKind team);
// In place of the RowProblem, these take a SampleProblem, a ScoreProblem and a RowGradientProblem.
const void* sampling_kernel(const RowProblem& logits, TeamKind team);
const void* scoring_kernel(const RowProblem& logits, TeamKind team);
const void* gradient_kernel(const RowGradientProblem& problem, TeamKind team);

}  // namespace samebits::gpu
