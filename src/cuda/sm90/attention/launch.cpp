#include "cuda/sm90/attention/launch.h"

#include <numeric>

#include "cuda/common/tensor_map.h"

namespace samebits::gpu::attention {
namespace {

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
KeyMaps map_keys(const AttentionProblem& p, int longest_run) {
  const int run_keys = p.is_paged ? std::gcd(p.page_size, longest_run) : longest_run;
  const auto k = tensor_of(p, p.k);
  const auto v = tensor_of(p, p.v);
  const bool is_empty = k.axes[1].size == 0 || k.axes[3].size == 0;
  if (run_keys < 8 || is_empty || !k.is_addressable() || !v.is_addressable()) return {};
  return {k.map("attention", kPanelColumns, run_keys), v.map("attention", kPanelColumns, run_keys),
          run_keys};
}

void launch_main(const Gpu& gpu, const Work& work, int blocks, int* counter, bool follows_decode,
                 Stream stream) {
  const AttentionProblem& p = work.problem;
  if (counter != nullptr && !follows_decode) {
    launch_kernel(gpu, "attention",
                  {.kernel = clearing_kernel(), .threads = 1, .overlaps_previous = true}, stream,
                  counter);
  }
  const int size = padded_head_size(p);
  const int consumers = lesser(ceil_div(p.queries * p.group, kConsumerRows), consumers_for(size));
  const Kernel kernel = main_kernel(p);
  launch_kernel(gpu, "attention",
                {.kernel = kernel.function,
                 .blocks = blocks,
                 .threads = threads_for(size),
                 .shared_bytes = kernel.shared_bytes,
                 .overlaps_previous = true},
                stream, Params{work, map_keys(p), consumers, counter, follows_decode});
}

}  // namespace samebits::gpu::attention
