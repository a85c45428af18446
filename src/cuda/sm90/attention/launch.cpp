// The host's side of attention: how far to split it, and the launches. Neither decides a bit.
#include "cuda/sm90/attention/launch.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "cuda/common/tensor_map.h"
#include "cuda/sm90/attention/config.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention {
namespace {

constexpr std::int64_t kCounterBytes = 16;
constexpr std::int64_t kMostPartialBytes = 64 << 20;

// The host does not know the lengths, only the room that there is for them.
class Plan {
 public:
  Plan(const Gpu& gpu, const AttentionProblem& p)
      : queries_(p.tokens() * p.heads()),
        segments_(ceil_div(p.slots, kSegmentKeys)),
        value_bytes_(std::int64_t{queries_} * segments_ * p.head_size *
                     std::int64_t{sizeof(float)}) {
    require_hopper(gpu);
    const std::int64_t blocks = p.is_packed()
                                    ? std::int64_t{first_block_of(p, p.batch, p.queries)} + 1
                                    : p.batch * ceil_div(p.queries * p.group, kBlockRows);
    const std::int64_t unsplit = blocks * p.kv_heads;
    if (unsplit > AttentionProblem::kLargestCount) {
      fail("attention", "{} rows of {} heads are too many; split the call", p.batch, p.kv_heads);
    }
    items_ = static_cast<int>(unsplit);
    if (value_bytes_ <= kMostPartialBytes) splits_ = choose_splits(gpu, p);
    blocks_ = std::min(items_ * splits_, gpu.multiprocessors);
    // Work items differ in cost, but clearing a counter for a few of them would cost more.
    has_counter_ = items_ * splits_ > 4 * blocks_;
  }

  std::int64_t workspace_bytes() const {
    if (splits_ == 1) return has_counter_ ? kCounterBytes : 0;
    return kCounterBytes + value_bytes_ +
           std::int64_t{queries_} * segments_ * std::int64_t{sizeof(arith::Weights)};
  }

  void launch(const Gpu& gpu, Params& params, std::byte* workspace, Stream stream) const {
    const AttentionProblem& p = params.problem;
    params.items_per_split = items_;
    params.splits = splits_;
    if (has_counter_) {
      params.counter = reinterpret_cast<int*>(workspace);
      launch_kernel(gpu, "attention",
                    {.kernel = clearing_kernel(), .threads = 1, .overlaps_previous = true}, stream,
                    params.counter);
    }
    if (splits_ > 1) {
      std::byte* values = workspace + kCounterBytes;
      params.partials = {reinterpret_cast<float*>(values),
                         reinterpret_cast<arith::Weights*>(values + value_bytes_), segments_};
    }
    const Kernel kernel = main_kernel(p);
    launch_kernel(gpu, "attention",
                  {.kernel = kernel.function,
                   .blocks = blocks_,
                   .threads = kThreads,
                   .shared_bytes = kernel.shared_bytes,
                   .overlaps_previous = true},
                  stream, params);
    if (splits_ == 1) return;
    launch_kernel(gpu, "attention",
                  {.kernel = merge_kernel(p),
                   .blocks = ceil_div(queries_, kMergeWarps),
                   .threads = kMergeWarps * 32,
                   .overlaps_previous = true},
                  stream, p, params.partials);
  }

 private:
  // Splitting costs a second kernel, and traffic that grows with the rows of a block. It pays where
  // the work items are too few to fill the GPU, or where one long row could keep it all waiting.
  int choose_splits(const Gpu& gpu, const AttentionProblem& p) const {
    const bool has_few_rows = queries_ / 16 <= items_;
    const int enough = has_few_rows ? gpu.multiprocessors : gpu.multiprocessors / 2;
    const bool may_be_ragged = p.key_start.exists() || p.key_end.exists() || p.key_offsets.exists();
    int splits = items_ < enough ? 4 * enough / items_ : 1;
    if (has_few_rows && may_be_ragged && segments_ > 8 && items_ < 8 * enough) {
      splits = std::max(splits, 8);
    }
    return std::max(std::min(splits, segments_), 1);
  }

  int queries_;
  int segments_;
  std::int64_t value_bytes_;
  int splits_ = 1;
  int items_;
  int blocks_;
  bool has_counter_;
};

TmaTensor<4> tensor_of(const AttentionProblem& p, const Heads<const void>& of) {
  Axis tokens{p.table.exists() ? p.pages : p.slots, of.token_stride};
  Axis items{p.key_offsets.exists() ? 1 : p.batch, of.batch_stride};
  if (p.is_paged) {
    tokens.size = p.page_size;
    items = {p.pages, of.page_stride};
  }
  return {of.data,
          size_of(p.dtype),
          {Axis{p.head_size, of.stride}, tokens, Axis{p.kv_heads, of.head_stride}, items}};
}

}  // namespace

// A box starts where the swizzle's pattern does, and stays within a page.
KeyMaps map_keys(const AttentionProblem& p) {
  const int run_keys = p.is_paged ? std::gcd(p.page_size, kTileKeys) : kTileKeys;
  const auto k = tensor_of(p, p.k);
  const auto v = tensor_of(p, p.v);
  const bool is_empty = k.axes[1].size == 0 || k.axes[3].size == 0;
  if (run_keys < 8 || is_empty || !k.is_addressable() || !v.is_addressable()) return {};
  return {k.map("attention", kPanelColumns, run_keys), v.map("attention", kPanelColumns, run_keys),
          run_keys};
}

void require_hopper(const Gpu& gpu) {
  if (gpu.is_hopper()) return;
  fail("attention", "{} has compute capability {}.{}; it needs the CPU or a Hopper GPU", gpu.name,
       gpu.major, gpu.minor);
}

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem) {
  return Plan(gpu, problem).workspace_bytes();
}

void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream) {
  const Plan plan(gpu, problem);
  Params params{};
  params.problem = problem;
  params.consumers = problem.queries * problem.group > kBlockRows / kConsumers ? kConsumers : 1;
  params.maps = map_keys(problem);
  plan.launch(gpu, params, workspace, stream);
}

}  // namespace samebits::gpu::attention
