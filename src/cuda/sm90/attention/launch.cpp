#include "cuda/sm90/attention/launch.h"

#include <numeric>

#include "core/fail.h"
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

void require_hopper(const Gpu& gpu) {
  if (gpu.is_hopper()) return;
  fail("attention", "{} has compute capability {}.{}; it needs the CPU or a Hopper GPU", gpu.name,
       gpu.major, gpu.minor);
}

}  // namespace samebits::gpu::attention
