#include "samebits/sample.h"

#include <tuple>

#include "samebits/logprobs.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

// Each setting is its tensor if there is one, and otherwise its number.
std::tuple<TorchTensor, TorchTensor, TorchTensor> sample_op(
    const TorchTensor& logits, const TorchTensor& seeds, const TorchTensor& positions,
    const OptionalTensor& temperatures, const OptionalTensor& top_ks, const OptionalTensor& top_ps,
    const OptionalTensor& min_ps, double temperature, std::int64_t top_k, double top_p,
    double min_p, bool has_ranks) {
  const Call call("sample", logits);
  const ConstView rows = as_row(call.view("logits", logits));
  SampleOptions options{temperature, top_k, top_p, min_p};
  if (const auto view = call.view("temperature", temperatures)) options.temperature = *view;
  if (const auto view = call.indices("top_k", top_ks)) options.top_k = *view;
  if (const auto view = call.view("top_p", top_ps)) options.top_p = *view;
  if (const auto view = call.view("min_p", min_ps)) options.min_p = *view;
  const auto tokens = call.allocate_indices<std::int64_t>({rows.shape[0]});
  const auto logprobs = call.allocate({rows.shape[0]}, DType::kFloat32);
  const auto ranks = call.allocate_indices<std::int64_t>({has_ranks ? rows.shape[0] : 0});
  sample({tokens.values,
          {static_cast<float*>(logprobs.view.data), tokens.values.size()},
          ranks.values},
         rows, call.indices("seeds", seeds), call.indices("positions", positions), call.stream(),
         options);
  return {tokens.tensor, logprobs.tensor, ranks.tensor};
}

LogprobOptions logprob_options(const Call& call, const OptionalTensor& temperatures,
                               double temperature) {
  if (const auto view = call.view("temperature", temperatures)) return {*view};
  return {temperature};
}

// The entropies are empty unless they are wanted.
std::tuple<TorchTensor, TorchTensor, TorchTensor> logprobs_op(const TorchTensor& logits,
                                                              const TorchTensor& tokens,
                                                              const OptionalTensor& temperatures,
                                                              double temperature,
                                                              bool wants_entropies) {
  const Call call("logprobs", logits);
  const ConstView rows = as_row(call.view("logits", logits));
  const auto own = call.allocate({rows.shape[0]}, DType::kFloat32);
  const auto entropies = call.allocate({wants_entropies ? rows.shape[0] : 0}, DType::kFloat32);
  const auto normalizers = call.allocate({rows.shape[0], 2}, DType::kFloat32);
  Scores out{own.view, normalizers.view};
  if (wants_entropies) out.entropies = entropies.view;
  logprobs(out, rows, call.indices("tokens", tokens), call.stream(),
           logprob_options(call, temperatures, temperature));
  return {own.tensor, entropies.tensor, normalizers.tensor};
}

TorchTensor logprobs_gradient_op(const TorchTensor& logits, const TorchTensor& tokens,
                                 const OptionalTensor& temperatures, const TorchTensor& normalizers,
                                 const TorchTensor& of_logprobs, const OptionalTensor& entropies,
                                 const OptionalTensor& of_entropies, double temperature,
                                 std::int64_t first_token, ScalarType dtype) {
  const Call call("logprobs_backward", logits);
  const ConstView rows = call.view("logits", logits);
  const auto of_logits = call.allocate(rows.shape, call.dtype("dtype", dtype));
  logprobs_backward(of_logits.view,
                    {call.view("of_logprobs", of_logprobs), call.view("normalizers", normalizers),
                     call.view("entropies", entropies), call.view("of_entropies", of_entropies)},
                    rows, call.indices("tokens", tokens), first_token, call.stream(),
                    logprob_options(call, temperatures, temperature));
  return of_logits.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("sample", boxed<sample_op>);
  library.impl("logprobs", boxed<logprobs_op>);
  library.impl("logprobs_gradient", boxed<logprobs_gradient_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "sample(Tensor logits, Tensor seeds, Tensor positions, Tensor? temperatures, Tensor? top_ks, "
      "Tensor? top_ps, Tensor? min_ps, float temperature, int top_k, float top_p, float min_p, "
      "bool has_ranks) -> (Tensor, Tensor, Tensor)");
  library.def(
      "logprobs(Tensor logits, Tensor tokens, Tensor? temperatures, float temperature, "
      "bool wants_entropies) -> (Tensor, Tensor, Tensor)");
  library.def(
      "logprobs_gradient(Tensor logits, Tensor tokens, Tensor? temperatures, Tensor normalizers, "
      "Tensor of_logprobs, Tensor? entropies, Tensor? of_entropies, float temperature, "
      "int first_token, ScalarType dtype) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
