#include "samebits/sample.h"

#include <tuple>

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
  const auto tokens = call.allocate_indices(rows.shape[0]);
  const auto logprobs = call.allocate({rows.shape[0]}, DType::kFloat32);
  const auto ranks = call.allocate_indices(has_ranks ? rows.shape[0] : 0);
  sample({tokens.values,
          {static_cast<float*>(logprobs.view.data), tokens.values.size()},
          ranks.values},
         rows, call.indices("seeds", seeds), call.indices("positions", positions), call.stream(),
         options);
  return {tokens.tensor, logprobs.tensor, ranks.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "sample(Tensor logits, Tensor seeds, Tensor positions, Tensor? temperatures, Tensor? top_ks, "
      "Tensor? top_ps, Tensor? min_ps, float temperature, int top_k, float top_p, float min_p, "
      "bool has_ranks) -> (Tensor, Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { library.impl("sample", boxed<sample_op>); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { library.impl("sample", boxed<sample_op>); }

}  // namespace samebits::binding
