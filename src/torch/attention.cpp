#include "samebits/attention.h"

#include <string>
#include <tuple>

#include "samebits/rope.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

// The arguments that both of attention's operators start with.
class Attention {
 public:
  Attention(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
            const OptionalTensor& key_start, const OptionalTensor& key_end,
            const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
            const OptionalTensor& block_table, const OptionalTensor& key_order,
            const OptionalTensor& keys_seen, bool causal, std::optional<double> scale)
      : call_("attention", q),
        q_(call_.view("q", q)),
        k_(call_.view("k", k)),
        v_(call_.view("v", v)),
        options_{.causal = causal,
                 .scale = scale,
                 .key_start = call_.indices("key_start", key_start),
                 .key_end = call_.indices("key_end", key_end),
                 .cu_seqlens_q = call_.indices("cu_seqlens_q", cu_seqlens_q),
                 .cu_seqlens_k = call_.indices("cu_seqlens_k", cu_seqlens_k),
                 .block_table = call_.indices("block_table", block_table),
                 .key_order = call_.indices("key_order", key_order),
                 .keys_seen = call_.indices("keys_seen", keys_seen)} {
    options_.workspace = call_.workspace(attention_workspace_bytes(q_, k_, v_, options_));
  }

  // With `tokens_first`, a result of [batch, heads, tokens, dim] has those two swapped.
  TorchTensor run(bool tokens_first) const {
    const int other = tokens_first ? 2 : 1;
    const auto out = call_.allocate(q_.transpose(1, other).shape, q_.dtype);
    attention(out.view.transpose(1, other), q_, k_, v_, call_.stream(), options_);
    return out.tensor;
  }

  void run_into(const TorchTensor& out) const {
    attention(call_.output("out", out), q_, k_, v_, call_.stream(), options_);
  }

 private:
  Call call_;
  ConstView q_;
  ConstView k_;
  ConstView v_;
  AttentionOptions options_;
};

// `Last` is `tokens_first` or `out`.
template <class Last>
auto attention_op(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                  const OptionalTensor& key_start, const OptionalTensor& key_end,
                  const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                  const OptionalTensor& block_table, const OptionalTensor& key_order,
                  const OptionalTensor& keys_seen, bool causal, std::optional<double> scale,
                  const Last& last) {
  const Attention attention(q, k, v, key_start, key_end, cu_seqlens_q, cu_seqlens_k, block_table,
                            key_order, keys_seen, causal, scale);
  if constexpr (std::is_same_v<Last, bool>) {
    return attention.run(last);
  } else {
    attention.run_into(last);
  }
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

TorchTensor rope_and_cache_op(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                              const TorchTensor& keys, const TorchTensor& values,
                              const TorchTensor& slots, const TorchTensor& positions,
                              const OptionalTensor& frequencies, double factor,
                              const OptionalTensor& q_weight, const OptionalTensor& k_weight,
                              double eps) {
  const Call call("rope_and_cache", q);
  const ConstView queries = call.view("q", q);
  const auto q_out = call.allocate(queries.shape, queries.dtype);
  rope_and_cache(q_out.view, {call.output("keys", keys), call.output("values", values)}, queries,
                 call.view("k", k), call.view("v", v), call.indices("positions", positions),
                 call.indices("slots", slots), call.stream(),
                 {.q_weight = call.view("q_weight", q_weight),
                  .k_weight = call.view("k_weight", k_weight),
                  .eps = eps,
                  .frequencies = call.view("frequencies", frequencies),
                  .factor = factor});
  return q_out.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("attention", boxed<attention_op<bool>>);
  library.impl("attention_out", boxed<attention_op<TorchTensor>>);
  library.impl("rope", boxed<rope_op>);
  library.impl("rope_and_cache", boxed<rope_and_cache_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  const std::string arguments =
      "(Tensor q, Tensor k, Tensor v, Tensor? key_start, Tensor? key_end, Tensor? cu_seqlens_q, "
      "Tensor? cu_seqlens_k, Tensor? block_table, Tensor? key_order, Tensor? keys_seen, "
      "bool causal, float? scale, ";
  library.def(("attention" + arguments + "bool tokens_first) -> Tensor").c_str());
  library.def(("attention_out" + arguments + "Tensor(a!) out) -> ()").c_str());
  library.def(
      "rope(Tensor q, Tensor k, Tensor positions, Tensor frequencies, float factor) "
      "-> (Tensor, Tensor)");
  library.def(
      "rope_and_cache(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, "
      "Tensor slots, Tensor positions, Tensor? frequencies, float factor, Tensor? q_weight, "
      "Tensor? k_weight, float eps) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
