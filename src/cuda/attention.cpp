// Which kernels run attention, and how far they split it. Neither decides a bit.
#include "cuda/attention.h"

#include <algorithm>

#include "core/fail.h"
#include "cuda/attention/backward/prepare.h"
#include "cuda/portable/attention/launch.h"
#include "cuda/sm90/attention/backward/launch.h"
#include "cuda/sm90/attention/decode/launch.h"
#include "cuda/sm90/attention/launch.h"

namespace samebits::gpu::attention {
namespace {

constexpr std::int64_t kCounterBytes = 16;
constexpr std::int64_t kMostPartialBytes = 64 << 20;

// The host does not know the lengths, only the room that there is for them. So where Hopper's
// decode kernel may have to decline, the main kernel is launched after it.
class Plan {
 public:
  Plan(const Gpu& gpu, const AttentionProblem& p)
      : p_(p),
        queries_(p.tokens() * p.heads()),
        segments_(ceil_div(p.most_keys(), kSegmentKeys)),
        value_bytes_(padded_head_size(p) * std::int64_t{sizeof(float)}) {
    const int rows =
        gpu.is_hopper() ? block_rows_for(padded_head_size(p)) : portable::block_rows(p);
    const std::int64_t blocks = p.is_packed()
                                    ? std::int64_t{first_block_of(p, rows, p.batch, p.queries)} + 1
                                    : p.batch * ceil_div(p.queries * p.group, rows);
    const std::int64_t unsplit = blocks * p.kv_heads;
    if (unsplit > AttentionProblem::kLargestCount) {
      fail("attention", "{} rows of {} heads are too many; split the call", p.batch, p.kv_heads);
    }
    items_ = static_cast<int>(unsplit);
    const std::int64_t wanted = std::int64_t{queries_} * segments_;
    const std::int64_t allowed = kMostPartialBytes / value_bytes_;
    if (wanted <= allowed) splits_ = choose_splits(gpu, p);
    // The workspace's size follows from shapes alone, so the layout is not asked yet.
    if (splits_ > 1 || (gpu.is_hopper() && decode::suits_shapes(p) && segments_ > 1)) {
      partials_ = static_cast<int>(std::min(wanted, allowed));
    }
    blocks_ = std::min(items_ * splits_, gpu.multiprocessors);
    // Work items differ in cost, but clearing a counter for a few of them would cost more.
    has_counter_ = gpu.is_hopper() && items_ * splits_ > 4 * blocks_;
  }

  // The counter, then the partials' tokens, values and weights.
  std::int64_t workspace_bytes() const {
    if (partials_ == 0) return has_counter_ ? kCounterBytes : 0;
    return values_offset() + partials_ * (value_bytes_ + std::int64_t{sizeof(arith::Weights)});
  }

  void launch(const Gpu& gpu, std::byte* workspace, Stream stream) const {
    const bool decodes = gpu.is_hopper() && decode::suits_shapes(p_) && decode::suits_layout(p_);
    const Partials partials = partials_in(workspace, decodes);
    const Work work{p_, items_, splits_, partials};
    int* counter = has_counter_ ? reinterpret_cast<int*>(workspace) : nullptr;
    if (decodes) decode::launch(gpu, p_, partials, partials_ / p_.heads(), counter, stream);
    if (!gpu.is_hopper()) {
      portable::launch(gpu, work, stream);
    } else if (!decodes || decode::may_decline(p_)) {
      launch_main(gpu, work, blocks_, counter, decodes, stream);
    }
    if (partials.segments == 0 && partials.tokens == nullptr) return;
    launch_kernel(gpu, "attention",
                  {.kernel = merge_kernel(p_),
                   .blocks = ceil_div(queries_, kMergeWarps),
                   .threads = kMergeWarps * 32,
                   .overlaps_previous = gpu.is_hopper()},
                  stream, p_, partials);
  }

 private:
  // Splitting costs a second kernel, and traffic that grows with the rows of a block. It pays where
  // the work items are too few to fill the GPU, or where one long row could keep it all waiting.
  int choose_splits(const Gpu& gpu, const AttentionProblem& p) const {
    const bool has_few_rows = queries_ / 16 <= items_;
    const int enough = has_few_rows ? gpu.multiprocessors : gpu.multiprocessors / 2;
    const bool may_be_ragged = p.key_start.exists() || p.key_end.exists() || p.key_offsets.exists();
    const int visited = std::min(segments_, p.window / kSegmentKeys + 2);
    int splits = items_ < enough ? 4 * enough / items_ : 1;
    if (has_few_rows && may_be_ragged && visited > 8 && items_ < 8 * enough) {
      splits = std::max(splits, 8);
    }
    return std::max(std::min(splits, visited), 1);
  }

  std::int64_t values_offset() const {
    return kCounterBytes + p_.tokens() * std::int64_t{sizeof(TokenParts)};
  }

  Partials partials_in(std::byte* workspace, bool decodes) const {
    if (partials_ == 0) return {};
    std::byte* values = workspace + values_offset();
    return {reinterpret_cast<float*>(values),
            reinterpret_cast<arith::Weights*>(values + partials_ * value_bytes_),
            splits_ > 1 ? segments_ : 0,
            decodes ? reinterpret_cast<TokenParts*>(workspace + kCounterBytes) : nullptr};
  }

  const AttentionProblem& p_;
  int queries_;
  int segments_;
  std::int64_t value_bytes_;  // of one partial
  int partials_ = 0;
  int splits_ = 1;
  int items_;
  int blocks_;
  bool has_counter_;
};

}  // namespace

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem) {
  return Plan(gpu, problem).workspace_bytes();
}

void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream) {
  Plan(gpu, problem).launch(gpu, workspace, stream);
}

std::int64_t gradients_workspace_bytes(const AttentionProblem& problem) {
  return backward::workspace_bytes(problem);
}

void run(const Gpu& gpu, const AttentionGradientProblem& problem, std::byte* workspace,
         Stream stream) {
  const AttentionProblem& p = problem.forward;
  const bool in_teams = !gpu.is_hopper() || backward::needs_teams(p);
  const int held_rows =
      in_teams ? backward::team_rows_for(padded_head_size(p)) : backward::kBlockRows;
  const backward::Work work = backward::prepare(gpu, problem, held_rows, workspace, stream);
  if (!gpu.is_hopper()) return portable::launch(gpu, work, stream);
  in_teams ? backward::launch_in_teams(gpu, work, stream) : backward::launch(gpu, work, stream);
}

}  // namespace samebits::gpu::attention
