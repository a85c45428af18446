// How long a plan takes, from its waves and its bytes. The constants are in cycles of a Hopper
// multiprocessor, fitted to timings of many plans on an H200 and, for kPlain, an H100.
#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cuda/gemm/launchers.h"

namespace samebits::gpu {
namespace {

constexpr double kCyclesPerSecond = 1.755e9;
constexpr double kKeptInL2 = 36e6;  // bytes

struct Costs {
  // Limits on a step of a chain, which takes 32 bytes of each row.
  struct {
    double per_shared_row;                // into shared memory, or out of it
    double per_weight_row;                // from L2, counted over all blocks
    double per_activation_row;            // less, since many blocks want the same ones at once
    double per_scattered_activation_row;  // on top, the less that they do
    double load_latency;                  // which the ring has to cover
    struct {
      double fixed;
      double per_column;
    } work[kMaxConsumers];  // of scaling or widening, with one consumer and with two
  } step;
  struct {
    double per_shard;
    double per_parked_column;
    double per_stored_column;  // more as the pieces that are stored get narrower
  } tile;
  struct {
    double per_last_chunk;
    double per_last_column;
    double cluster;
    double start;  // matters only between two feeds that can take the same product
  } whole;
};

constexpr Costs kPlain{
    {0.146, 0.0061, 0.0019, 0.0023, 1060, {{0, 0}, {0, 0}}}, {375, 11.3, 1.9}, {294, 6.9, 1830, 0}};
constexpr Costs kFp8AtEnd{{0.189, 0.00542, 0.00197, 0.000295, 1600, {{14.5, 0.501}, {24.1, 0.581}}},
                          {942, 9.15, 1.17},
                          {325, 0.37, 772, 6100}};
constexpr Costs kFp8ByPanel{{0.189, 0.0061, 0.00119, 0.000274, 587, {{21.3, 0.554}, {20.5, 1.02}}},
                            {805, 7.72, 6.08},
                            {128, 0.24, 604, 7070}};
constexpr Costs kFp8ByColumn{{0.21, 0.00633, 0.00168, 0.000547, 672, {{10.7, 1.1}, {10.5, 1.76}}},
                             {718, 6.51, 4.72},
                             {110, 0.475, 614, 6840}};
constexpr Costs kMxfp8Rows{{0.0888, 0.0135, 0.00164, 0.000687, 683, {{65.1, 0.467}, {95.3, 0.74}}},
                           {696, 11.5, 1.21},
                           {481, 0.418, 1210, 6930}};
constexpr Costs kMxfp8Columns{{0.209, 0.0166, 0.00119, 0.000724, 692, {{10.3, 1.34}, {15.1, 1.86}}},
                              {308, 11.3, 2.48},
                              {547, 21.3, 258, 7730}};

// For weights stored as [K, N].
constexpr double kPerNMajorBox = 16;
constexpr double kNarrowBoxLoss = 0.18;

const Costs& costs_of(const GemmProblem& p, Feed feed) {
  if (feed == Feed::kPlain) return kPlain;
  if (feed != Feed::kFp8) return feed == Feed::kMxfp8Rows ? kMxfp8Rows : kMxfp8Columns;
  const Scaling scaling = scaling_of(p);
  return scaling == Scaling::kAtEnd     ? kFp8AtEnd
         : scaling == Scaling::kByPanel ? kFp8ByPanel
                                        : kFp8ByColumn;
}

// Like the greatest, but two limits that are close get in each other's way.
double slowest(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

// `p` is the problem as it runs.
double step_cycles(const Gpu& gpu, const GemmProblem& p, const GemmPlan& plan) {
  const TileTraits tile = tile_traits(p, plan);
  const auto& cost = costs_of(p, tile.feed).step;
  const auto& work = cost.work[plan.consumers - 1];
  const Tiling tiling = tiling_of(p, plan);
  const double x_rows = 1.0 * shared_layout(p, plan).x_rows * tile.x_row_bytes() / kBlockRowBytes;
  const double own_x = x_rows / plan.cluster_n;
  const double own_w = (tile.feed == Feed::kMxfp8Columns ? 0.5 : 1.0) * plan.width / plan.cluster_m;
  const double scatter = 1 - 1.0 / (plan.swapped ? tiling.across : tiling.down);
  const double from_l2 =
      (plan.swapped ? own_x : own_w) * cost.per_weight_row +
      (plan.swapped ? own_w : own_x) *
          (cost.per_activation_row + scatter * cost.per_scattered_activation_row);
  return slowest(
      {plan.consumers * plan.width / 2.0,
       cost.per_shared_row * (plan.consumers * (kConsumerRows + plan.width) + x_rows + plan.width),
       work.fixed + work.per_column * plan.width,
       from_l2 * plan.clusters * plan.cluster_size() * gpu.tenants,
       cost.load_latency / ((plan.stages - 1) * tile.depth() * 4),
       plan.major == Major::kN ? kPerNMajorBox * plan.width / tile.chunk_columns() : 0});
}

double wgmma_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan) {
  const GemmProblem p = plan.swapped ? with_operands_swapped(problem) : problem;
  const TileTraits tile = tile_traits(p, plan);
  const Costs& cost = costs_of(p, tile.feed);
  const int shards = static_cast<int>(p.shards) / plan.split;
  const double steps = 4.0 * tile.depth() * shards * static_cast<double>(stages_per_shard(p, tile));
  const double narrowness = 64.0 / tile.chunk_columns();
  const double per_tile =
      steps * step_cycles(gpu, p, plan) + shards * cost.tile.per_shard +
      (ceil_div(shards, 1 << tile.register_levels()) - 1) * plan.width *
          cost.tile.per_parked_column +
      plan.consumers * plan.width * cost.tile.per_stored_column * (plan.swapped ? 4 : narrowness);
  const int waves =
      ceil_div(tiling_of(p, plan).count, plan.clusters) * std::max(plan.tiles_per_round, 1);

  const double weight_bytes =
      static_cast<double>(size_of(problem.w.dtype) * problem.batch.count * problem.n * problem.k);
  // Each tile of a round reads its weights again, by when they may have left L2.
  const double all_weights = weight_bytes * gpu.tenants;
  const int reads = all_weights > kKeptInL2 ? std::max(plan.tiles_per_round, 1) : 1;
  const double from_memory = all_weights * reads / gpu.memory_bytes_per_second * kCyclesPerSecond *
                             (plan.major == Major::kN ? 1 + kNarrowBoxLoss * (narrowness - 1) : 1);

  const double ends =
      cost.whole.per_last_chunk * plan.width / tile.chunk_columns() +
      cost.whole.per_last_column * plan.width * shared_layout(p, plan).x_rows / kConsumerRows +
      (plan.cluster_size() > 1 ? cost.whole.cluster : 0) + cost.whole.start;
  return slowest({waves * per_tile, from_memory}) + ends;
}

}  // namespace

double estimate_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan) {
  if (plan.kernel == GemmPlan::Kernel::kWgmma) return wgmma_cycles(gpu, problem, plan);
  // These only have to be told apart, and to lose to wgmma. A large tile is four small ones' work.
  constexpr double kBehindWgmma = 1e15;
  const std::int64_t tiles =
      problem.batch.count * ceil_div(problem.m, plan.width) * ceil_div(problem.n, plan.width);
  const auto waves = static_cast<double>(ceil_div(tiles, gpu.multiprocessors));
  return kBehindWgmma * waves * (plan.width == kLargeTile ? 2.5 : 1);
}

GemmPlan choose_plan(const Gpu& gpu, const GemmProblem& problem) {
  GemmPlan best;
  double least = INFINITY;
  for (const GemmPlan& plan : candidate_plans(gpu, problem)) {
    if (const double cycles = estimate_cycles(gpu, problem, plan); cycles < least) {
      least = cycles;
      best = plan;
    }
  }
  return best;
}

}  // namespace samebits::gpu
