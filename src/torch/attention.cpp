#include "samebits/attention.h"

#include <tuple>

#include "samebits/rope.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

// With `tokens_first`, a result of [batch, heads, tokens, dim] is returned with those two swapped.
TorchTensor attention_op(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                         const OptionalTensor& key_start, const OptionalTensor& key_end,
                         const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                         const OptionalTensor& block_table, const OptionalTensor& key_order,
                         const OptionalTensor& keys_seen, bool causal, std::optional<double> scale,
                         bool tokens_first) {
  Call call("attention", q);
  const ConstView queries = call.view("q", q);
  const ConstView keys = call.view("k", k);
  const ConstView values = call.view("v", v);
  AttentionOptions options{.causal = causal,
                           .scale = scale,
                           .key_start = call.indices("key_start", key_start),
                           .key_end = call.indices("key_end", key_end),
                           .cu_seqlens_q = call.indices("cu_seqlens_q", cu_seqlens_q),
                           .cu_seqlens_k = call.indices("cu_seqlens_k", cu_seqlens_k),
                           .block_table = call.indices("block_table", block_table),
                           .key_order = call.indices("key_order", key_order),
                           .keys_seen = call.indices("keys_seen", keys_seen)};
  options.workspace = call.workspace(attention_workspace_bytes(queries, keys, values, options));
  const int other = tokens_first ? 2 : 1;
  const auto out = call.allocate(queries.transpose(1, other).shape, queries.dtype);
  attention(out.view.transpose(1, other), queries, keys, values, call.stream(), options);
  return out.tensor;
}

std::tuple<TorchTensor, TorchTensor> rope_op(const TorchTensor& q, const TorchTensor& k,
                                             const TorchTensor& positions,
                                             const TorchTensor& frequencies, double factor) {
  const Call call("rope", q);
  const ConstView queries = call.view("q", q);
  const ConstView keys = call.view("k", k);
  const auto q_out = call.allocate(queries.shape, queries.dtype);
  const auto k_out = call.allocate(keys.shape, keys.dtype);
  rope(q_out.view, k_out.view, queries, keys, call.indices("positions", positions),
       call.view("frequencies", frequencies), call.stream(), {.factor = factor});
  return {q_out.tensor, k_out.tensor};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("attention", boxed<attention_op>);
  library.impl("rope", boxed<rope_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? key_start, Tensor? key_end, "
      "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? block_table, Tensor? key_order, "
      "Tensor? keys_seen, bool causal, float? scale, bool tokens_first) -> Tensor");
  library.def(
      "rope(Tensor q, Tensor k, Tensor positions, Tensor frequencies, float factor) "
      "-> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
