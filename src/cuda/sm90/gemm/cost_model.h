// How long a GEMM plan takes, from its waves and its bytes. Nothing is timed at run time.
#pragma once

#include "cuda/sm90/gemm/plan.h"

namespace samebits::gpu {

// The model counts in cycles of a Hopper multiprocessor at this clock.
inline constexpr double kCyclesPerSecond = 1.755e9;

// The constants for one operand format and kind of scaling.
struct Costs {
  // Limits on a step of a chain, which takes 32 bytes of each row.
  double step_per_shared_row;                // into shared memory, or out of it
  double step_per_weight_row;                // from L2, counted over all blocks
  double step_per_activation_row;            // less, since many blocks want the same ones at once
  double step_per_scattered_activation_row;  // on top, the less that they do
  double step_per_arriving_row;              // also if it is multicast
  double load_latency;                       // which the ring has to cover
  double step_per_streamed_row;              // from memory into one multiprocessor
  double throttling;  // the share of their speed that the tensor cores lose when all are busy

  // Another limit on a step: issuing, scaling or widening, by the number of consumer warpgroups.
  double one_consumer_step;
  double one_consumer_step_per_column;
  double two_consumer_step;
  double two_consumer_step_per_column;

  // For each tile.
  double tile_per_shard;
  double tile_per_parked_column;  // of the shard tree, in local memory
  double tile_per_stored_column;  // more as the pieces that are stored get narrower

  // Once for the kernel.
  double memory_loss;  // against its nominal speed, as a share of the time
  // On top, for few rows, if a stage takes only 128 bytes of a weight's row.
  double short_read_loss;
  double last_tile_per_column;
  double split;
  double split_per_column;
  double cluster_launch;
  // On over half the GPU, so that the next such kernel cannot start beside it.
  double crowded_launch;
  double launch;  // decides only between two formats that can take the same product
};

// Which of the tables in fitted_costs.h applies to a wgmma plan.
const Costs& costs_of(const GemmProblem& problem, const GemmPlan& plan);

// For a wgmma plan, with any constants.
double wgmma_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                    const Costs& costs);

double estimate_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan);

// The candidate with the least estimate.
GemmPlan choose_plan(const Gpu& gpu, const GemmProblem& problem);

}  // namespace samebits::gpu
