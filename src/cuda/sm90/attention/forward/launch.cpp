// Which kernels run attention, and how far they split it. Neither decides a bit.
#include "cuda/sm90/attention/forward/launch.h"

#include <algorithm>

#include "core/fail.h"
#include "cuda/sm90/attention/config.h"
#include "cuda/sm90/attention/decode/launch.h"
#include "cuda/sm90/attention/launch.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention::forward {
namespace {

constexpr std::int64_t kCounterBytes = 16;
constexpr std::int64_t kMostPartialBytes = 64 << 20;

// The host does not know the lengths, only the room that there is for them. So where the decode
// kernel may have to decline, the main kernel is launched after it.
class Plan {
 public:
  Plan(const Gpu& gpu, const AttentionProblem& p)
      : p_(p),
        queries_(p.tokens() * p.heads()),
        segments_(ceil_div(p.slots, kSegmentKeys)),
        value_bytes_(p.head_size * std::int64_t{sizeof(float)}) {
    require_hopper(gpu);
    const std::int64_t blocks = p.is_packed()
                                    ? std::int64_t{first_block_of(p, p.batch, p.queries)} + 1
                                    : p.batch * ceil_div(p.queries * p.group, kBlockRows);
    const std::int64_t unsplit = blocks * p.kv_heads;
    if (unsplit > AttentionProblem::kLargestCount) {
      fail("attention", "{} rows of {} heads are too many; split the call", p.batch, p.kv_heads);
    }
    items_ = static_cast<int>(unsplit);
    const std::int64_t wanted = std::int64_t{queries_} * segments_;
    const std::int64_t allowed = kMostPartialBytes / value_bytes_;
    if (wanted <= allowed) splits_ = choose_splits(gpu, p);
    // The workspace's size follows from shapes alone, so the layout is not asked yet.
    if (splits_ > 1 || (decode::suits_shapes(p) && segments_ > 1)) {
      partials_ = static_cast<int>(std::min(wanted, allowed));
    }
    blocks_ = std::min(items_ * splits_, gpu.multiprocessors);
    // Work items differ in cost, but clearing a counter for a few of them would cost more.
    has_counter_ = items_ * splits_ > 4 * blocks_;
  }

  // The counter, then the partials' tokens, values and weights.
  std::int64_t workspace_bytes() const {
    if (partials_ == 0) return has_counter_ ? kCounterBytes : 0;
    return values_offset() + partials_ * (value_bytes_ + std::int64_t{sizeof(arith::Weights)});
  }

  void launch(const Gpu& gpu, std::byte* workspace, Stream stream) const {
    const bool decodes = decode::suits_shapes(p_) && decode::suits_layout(p_);
    const Partials partials = partials_in(workspace, decodes);
    int* counter = has_counter_ ? reinterpret_cast<int*>(workspace) : nullptr;
    if (decodes) {
      decode::launch(gpu, p_, partials, partials_ / p_.heads(), counter, stream);
    } else if (has_counter_) {
      launch_kernel(gpu, "attention",
                    {.kernel = clearing_kernel(), .threads = 1, .overlaps_previous = true}, stream,
                    counter);
    }
    if (!decodes || decode::may_decline(p_)) launch_main(gpu, partials, counter, decodes, stream);
    if (partials.segments == 0 && partials.tokens == nullptr) return;
    launch_kernel(gpu, "attention",
                  {.kernel = merge_kernel(p_),
                   .blocks = ceil_div(queries_, kMergeWarps),
                   .threads = kMergeWarps * 32,
                   .overlaps_previous = true},
                  stream, p_, partials);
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

  void launch_main(const Gpu& gpu, const Partials& partials, int* counter, bool follows_decode,
                   Stream stream) const {
    const Kernel kernel = main_kernel(p_);
    launch_kernel(
        gpu, "attention",
        {.kernel = kernel.function,
         .blocks = blocks_,
         .threads = kThreads,
         .shared_bytes = kernel.shared_bytes,
         .overlaps_previous = true},
        stream,
        Params{.maps = map_keys(p_),
               .problem = p_,
               .consumers = std::min(ceil_div(p_.queries * p_.group, kConsumerRows), kConsumers),
               .items_per_split = items_,
               .splits = splits_,
               .counter = counter,
               .partials = partials,
               .follows_decode = follows_decode});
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

}  // namespace samebits::gpu::attention::forward
