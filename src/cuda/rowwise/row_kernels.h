// What the host and the row kernels agree on.
#pragma once

#include "core/row_problem.h"

namespace samebits::gpu {

inline constexpr int kPackColumns = 8;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxTeamWarps = 256;
inline constexpr int kMaxRowThreads = 1024;

// The packs that a thread holds. More of them keep more bytes in flight for the same registers, and
// fewer finish a lone row sooner.
inline constexpr int kUsualPacks = 4;
inline constexpr int kManyPacks = 8;

// blockDim.x threads of each of `blocks` blocks share a row, and a block has blockDim.y rows.
// blockDim.x is a multiple of the warp, or else a power of two of at least kUsualPacks. With
// several spans, the team's size is a power of two.
struct TeamShape {
  int blocks = 1;
  int spans = 1;
};

// Each takes (RowProblem, TeamShape). See Team for `dense`.
const void* norm_kernel(const RowProblem& problem, bool dense);
const void* reduction_kernel(const RowProblem& problem, bool dense);
// kManyPacks is for dense 16-bit rows only.
const void* softmax_kernel(const RowProblem& problem, bool dense, int packs);

}  // namespace samebits::gpu
