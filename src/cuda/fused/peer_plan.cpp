#include "cuda/fused/peer_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cuda/fused/peer_launch.h"
#include "cuda/fused/peer_params.h"
#include "cuda/sm90/gemm/cost_model.h"
#include "cuda/sm90/gemm/launch.h"

namespace samebits::gpu {
namespace {

thread_local PeerPlanChooser plan_override = nullptr;

// In cycles, as in the cost model, fitted to ranks that share an H100.
constexpr struct {
  double start = 8900;
  double per_round = 2600;
  double per_chunk = 420;
  double per_sent_byte = 0.048;
  double per_evicted_byte = 0.036;  // on top, if the inboxes are more than
  double kept_bytes = 30e6;
  double per_awaited_byte = 0.02;  // that one owner sums while the other ranks wait
  double gather_start = 25000;
  double per_gathered_byte = 0.00038;
} kFused;
constexpr struct {
  double of_products = 0.92;  // one rank's overlaps the next one's
  double start = 21000;
  double per_scattered_byte = 0.0013;
  double per_reduced_byte = 0.0022;
} kStaged;

// Not fitted: NVLink's nominal 450 GB/s. It keeps large all-reduces from going to every rank.
constexpr double kPerLinkByte = 0.0039;

// A nominal Hopper, or the part of it that one of `tenants` has.
Gpu share_of(Gpu gpu, const HeapLayout& layout, int tenants) {
  constexpr int kStrandedByLargeClusters = 16;
  const int all = layout.multiprocessors * layout.sharers;
  gpu.tenants = tenants;
  gpu.multiprocessors = lesser(all, layout.channels * layout.sharers) / tenants;
  gpu.memory_bytes_per_second = 3.35e12;
  const int in_large_clusters = greater(all - kStrandedByLargeClusters, 0) / tenants;
  gpu.resident_clusters = {0, gpu.multiprocessors, gpu.multiprocessors / 2, 0,
                           lesser(gpu.multiprocessors, in_large_clusters) / 4};
  return gpu;
}

// Whether every rank has enough rows of its own that none of its tiles would be all padding.
bool can_tile_by_owner(const SummedProduct& product, int world_size) {
  const std::int64_t padding = product.rows_per_rank * world_size - product.gemm.m;
  return padding < lesser(product.rows_per_rank, kWarpRows);
}

// `p` is the problem as it runs.
double exchange_cycles(const SummedProduct& product, const GemmProblem& p, const GemmPlan& plan,
                       const HeapHandle& heap) {
  const TileTraits tile = tile_traits(p, plan);
  const int rounds = ceil_div(tiling_of(p, plan).count, plan.clusters);
  const int copies = plan.tiles_per_round > 1 || product.has_all ? heap.world_size : 1;
  const double sent =
      1.0 * copies * shared_layout(p, plan).x_rows * plan.width * tile.out_bytes / plan.split;
  const double inboxes =
      sent * plan.clusters * plan.cluster_size() * heap.layout.sharers * lesser(rounds, 2);
  const double per_byte =
      kFused.per_sent_byte + (inboxes > kFused.kept_bytes ? kFused.per_evicted_byte : 0);
  const auto tile_rows = static_cast<double>(lesser<std::int64_t>(
      product.gemm.m, plan.swapped ? plan.width : plan.consumers * kConsumerRows));
  const double of_one_owner = std::min(static_cast<double>(product.rows_per_rank) / tile_rows, 1.0);
  const double awaited = copies == 1 ? sent * heap.world_size * of_one_owner : 0;
  const double gather = kFused.gather_start + kFused.per_gathered_byte * heap.layout.sharers *
                                                  static_cast<double>(product.out.bytes());
  const int shots = !product.has_all ? 1 : plan.tiles_per_round > 1 ? 2 : heap.world_size;
  const double link = kPerLinkByte * static_cast<double>(p.m * p.n * tile.out_bytes) * shots *
                      (heap.world_size - heap.layout.sharers) / heap.world_size *
                      (plan.tiles_per_round > 1 ? heap.world_size : 1);
  return link + kFused.start + (plan.tiles_per_round > 1 && product.has_all ? gather : 0) +
         rounds * (kFused.per_round + kFused.per_chunk * plan.width / tile.chunk_columns() +
                   per_byte * sent + kFused.per_awaited_byte * awaited);
}

// Of `linear` and then the collective, for ranks that share the GPU.
double staged_cycles(const Gpu& gpu, const HeapLayout& layout, const SummedProduct& product) {
  const Gpu whole = share_of(gpu, layout, 1);
  const GemmProblem& p = product.gemm;
  const double per_byte = product.has_all ? kStaged.per_reduced_byte : kStaged.per_scattered_byte;
  return kStaged.start +
         layout.sharers * (kStaged.of_products * estimate_cycles(whole, p, choose_plan(whole, p)) +
                           per_byte * static_cast<double>(p.m * p.n * size_of(p.out.dtype)));
}

std::optional<GemmPlan> fastest(const Gpu& gpu, const HeapHandle& heap,
                                const SummedProduct& product) {
  const HeapLayout& layout = heap.layout;
  // A small heap has few channels, and would leave the other multiprocessors idle.
  if (4 * layout.channels < 3 * layout.multiprocessors) return std::nullopt;
  const std::vector<PeerPlan> plans = peer_plans(gpu, heap, product);
  if (plans.empty()) return std::nullopt;
  const PeerPlan best = std::ranges::min(plans, {}, &PeerPlan::cycles);
  // With no link to hide, a product of a wave or two can do better with all of the GPU in turn.
  const bool has_no_link = layout.sharers == heap.world_size;
  if (has_no_link && staged_cycles(gpu, layout, product) < best.cycles) return std::nullopt;
  return best.plan;
}

// The key is all that `fastest` looks at.
std::optional<GemmPlan> remembered_plan(const Gpu& gpu, const HeapHandle& heap,
                                        const SummedProduct& product) {
  constexpr std::size_t kMostPlans = 4096;
  const HeapLayout& layout = heap.layout;
  const std::tuple key(plan_key(gpu, product.gemm), product.rows_per_rank, product.has_all,
                       heap.world_size, layout.channels, layout.sharers, layout.multiprocessors,
                       layout.outbox_bytes);
  thread_local std::map<std::remove_const_t<decltype(key)>, std::optional<GemmPlan>> plans;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = fastest(gpu, heap, product);
}

// The scaling decides where the last tile starts.
std::uint64_t signature_of(const GemmPlan& plan, Scaling scaling) {
  auto signature = static_cast<std::uint64_t>(scaling);
  for (const int value : {plan.width, int{plan.swapped}, plan.consumers, plan.cluster_m,
                          plan.cluster_n, plan.split, plan.clusters, plan.tiles_per_round}) {
    signature = signature * 263 + value;
  }
  return signature;
}

}  // namespace

std::vector<PeerPlan> peer_plans(const Gpu& gpu, const HeapHandle& heap,
                                 const SummedProduct& product) {
  std::vector<PeerPlan> plans;
  const GemmProblem& whole = product.gemm;
  if (whole.batch.rank != 0 || whole.n % 8 != 0 || !is_aligned(whole.out.data, 16)) return plans;
  const Gpu share = share_of(gpu, heap.layout, heap.layout.sharers);
  for (const int tiles : {1, heap.world_size}) {
    if (tiles > 1 && !can_tile_by_owner(product, heap.world_size)) continue;
    const GemmProblem tiled = tiled_part(product, tiles);
    for (GemmPlan plan : candidate_plans(share, tiled)) {
      if (plan.kernel != GemmPlan::Kernel::kWgmma || plan.major != Major::kK) continue;
      const GemmProblem p = plan.swapped ? with_operands_swapped(tiled) : tiled;
      const TileTraits tile = tile_traits(p, plan);
      const int inbox =
          heap.world_size * plan.consumers * kConsumerRows * plan.width * tile.out_bytes;
      if (std::ranges::count(peer_widths_of(tile.format, tile.out_bytes == 4), plan.width) == 0 ||
          inbox > heap.layout.outbox_bytes || (tiles > 1 && plan.split > 1)) {
        continue;
      }
      plan.tiles_per_round = tiles;
      plan.staged = plan.staged && (tiles > 1 || product.has_all);
      if (!complete(share, p, plan)) continue;
      plans.push_back(
          {plan, estimate_cycles(share, tiled, plan) + exchange_cycles(product, p, plan, heap)});
    }
  }
  return plans;
}

std::optional<Fusion> fuse(const Gpu& gpu, const HeapHandle& heap, const SummedProduct& product) {
  const auto plan = plan_override != nullptr ? plan_override(peer_plans(gpu, heap, product))
                                             : remembered_plan(gpu, heap, product);
  if (!plan) return std::nullopt;
  return Fusion{.signature = signature_of(*plan, scaling_of(product.gemm)),
                .scatters = plan->tiles_per_round > 1 || !product.has_all,
                .prepare =
                    [&, plan](Stream stream) {
                      const DeviceScope scope(gpu.index);
                      if (product.prepare)
                        prepare_x(gpu, *product.prepare, product.gemm, *plan, stream);
                    },
                .start =
                    [&, plan](const Request& request, Stream stream) {
                      const DeviceScope scope(gpu.index);
                      launch_peer_gemm(gpu, heap, request, product, *plan, stream);
                    }};
}

void override_peer_plans(PeerPlanChooser choose) { plan_override = choose; }

}  // namespace samebits::gpu
