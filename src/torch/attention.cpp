#include "samebits/attention.h"

#include <string>
#include <tuple>

#include "samebits/gradients.h"
#include "samebits/rope.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

// A result like `like`. With `tokens_first`, its tensor has dimensions 1 and 2 swapped.
Call::Result allocate_like(const Call& call, const ConstView& like, bool tokens_first) {
  const int other = tokens_first ? 2 : 1;
  const auto result = call.allocate(like.transpose(1, other).shape, like.dtype);
  return {result.tensor, result.view.transpose(1, other)};
}

// The arguments that all of attention's operators start with.
struct Attention {
  Call call;
  ConstView q;
  ConstView k;
  ConstView v;
  AttentionOptions options;

  Call::Result allocate_per_query() const {
    return call.allocate(
        q.rank() == 3 ? Dims{q.shape[0], q.shape[1]} : Dims{q.shape[0], q.shape[2], q.shape[1]},
        DType::kFloat32);
  }

  void run(const OptionalTensor& lse, const TorchTensor& out) {
    options.workspace = call.workspace(attention_workspace_bytes(q, k, v, options));
    const View to = call.output("out", out);
    if (!lse) return attention(to, q, k, v, call.stream(), options);
    attention(to, call.output("lse", *lse), q, k, v, call.stream(), options);
  }

  std::tuple<TorchTensor, TorchTensor> run(bool tokens_first) {
    options.workspace = call.workspace(attention_workspace_bytes(q, k, v, options));
    const auto out = allocate_like(call, q, tokens_first);
    const auto lse = allocate_per_query();
    attention(out.view, lse.view, q, k, v, call.stream(), options);
    return {out.tensor, lse.tensor};
  }

  // `tokens_first` is for the first three, so none may then be packed or paged. The fourth has the
  // terms of the sinks' gradient, and is empty without sinks.
  std::tuple<TorchTensor, TorchTensor, TorchTensor, TorchTensor> run(
      bool tokens_first, const TorchTensor& out, const TorchTensor& lse,
      const TorchTensor& gradient, const OptionalTensor& lse_gradient) {
    const AttentionPass forward{q,
                                k,
                                v,
                                call.view("out", out),
                                call.view("lse", lse),
                                call.view("lse_gradient", lse_gradient)};
    options.workspace = call.workspace(attention_backward_workspace_bytes(forward, options));
    const auto of_q = allocate_like(call, q, tokens_first);
    const auto of_k = allocate_like(call, k, tokens_first);
    const auto of_v = allocate_like(call, v, tokens_first);
    const auto of_sinks =
        options.sinks ? allocate_per_query() : call.allocate({0}, DType::kFloat32);
    AttentionGradients results{of_q.view, of_k.view, of_v.view};
    if (options.sinks) results.of_sinks = of_sinks.view;
    attention_backward(results, call.view("gradient", gradient), forward, call.stream(), options);
    return {of_q.tensor, of_k.tensor, of_v.tensor, of_sinks.tensor};
  }
};

template <class... Others>
auto attention_op(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                  const OptionalTensor& sinks, const OptionalTensor& key_start,
                  const OptionalTensor& key_end, const OptionalTensor& cu_seqlens_q,
                  const OptionalTensor& cu_seqlens_k, const OptionalTensor& block_table,
                  const OptionalTensor& key_order, const OptionalTensor& keys_seen,
                  const OptionalTensor& keys_dropped, bool causal,
                  std::optional<std::int64_t> window, std::optional<double> scale,
                  std::optional<double> softcap, const Others&... others) {
  const Call call("attention", q);
  Attention attention{call,
                      call.view("q", q),
                      call.view("k", k),
                      call.view("v", v),
                      {.causal = causal,
                       .scale = scale,
                       .key_start = call.indices("key_start", key_start),
                       .key_end = call.indices("key_end", key_end),
                       .cu_seqlens_q = call.indices("cu_seqlens_q", cu_seqlens_q),
                       .cu_seqlens_k = call.indices("cu_seqlens_k", cu_seqlens_k),
                       .block_table = call.indices("block_table", block_table),
                       .key_order = call.indices("key_order", key_order),
                       .keys_seen = call.indices("keys_seen", keys_seen),
                       .window = window,
                       .keys_dropped = call.indices("keys_dropped", keys_dropped),
                       .softcap = softcap,
                       .sinks = call.view("sinks", sinks)}};
  return attention.run(others...);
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
                              double eps, bool zero_centered) {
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
                  .factor = factor,
                  .zero_centered = zero_centered});
  return q_out.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("attention", boxed<attention_op<bool>>);
  library.impl("attention_gradients",
               boxed<attention_op<bool, TorchTensor, TorchTensor, TorchTensor, OptionalTensor>>);
  library.impl("attention_out", boxed<attention_op<OptionalTensor, TorchTensor>>);
  library.impl("rope", boxed<rope_op>);
  library.impl("rope_and_cache", boxed<rope_and_cache_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  const std::string arguments =
      "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? key_start, Tensor? key_end, "
      "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? block_table, Tensor? key_order, "
      "Tensor? keys_seen, Tensor? keys_dropped, bool causal, int? window, float? scale, "
      "float? softcap, ";
  library.def(("attention" + arguments + "bool tokens_first) -> (Tensor, Tensor)").c_str());
  library.def(("attention_gradients" + arguments +
               "bool tokens_first, Tensor out, Tensor lse, Tensor gradient, "
               "Tensor? lse_gradient) -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(("attention_out" + arguments + "Tensor(b!)? lse, Tensor(a!) out) -> ()").c_str());
  library.def(
      "rope(Tensor q, Tensor k, Tensor positions, Tensor frequencies, float factor) "
      "-> (Tensor, Tensor)");
  library.def(
      "rope_and_cache(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, "
      "Tensor slots, Tensor positions, Tensor? frequencies, float factor, Tensor? q_weight, "
      "Tensor? k_weight, float eps, bool zero_centered) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
