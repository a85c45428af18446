// In what tiles the wgmma kernel runs a grouped product. The host does not know how the rows are
// divided, so a plan suits an even division. It decides speed alone, and runs any division.
// There are no clusters: the rows that they waste cost as much as their multicast saves.
#pragma once

#include <optional>
#include <vector>

#include "cuda/sm90/gemm/plan.h"
#include "cuda/sm90/grouped/params.h"

namespace samebits::gpu {

struct GroupedPlan {
  GemmPlan gemm;
  int tile_rows = 0;  // if the groups divide M: what a block takes, which may be less than it could
};

// The problem with its groups as a batch, in which each item has all rows.
GemmProblem as_batch(const GroupedProblem& problem);
// The same, but each item has the rows of one tile, if the groups divide M.
GemmProblem as_tiled(const GroupedProblem& problem, const GroupedPlan& plan);

// Every plan for operands that lie so.
std::vector<GroupedPlan> grouped_plans(const Gpu& gpu, const GroupedProblem& problem, Major major);
GroupedPlan choose_grouped_plan(const Gpu& gpu, const GroupedProblem& problem, Major major);

}  // namespace samebits::gpu
