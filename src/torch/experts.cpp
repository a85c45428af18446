#include "samebits/experts.h"

#include <tuple>

#include "tensors.h"

namespace samebits::binding {
namespace {

// A size of 0 where the rank is wrong, which the library says before it looks at the output.
std::int64_t size_or_none(const Dims& shape, int dim) {
  return dim < shape.size() ? shape[dim] : 0;
}

std::tuple<TorchTensor, TorchTensor> route_op(const TorchTensor& logits, const OptionalTensor& bias,
                                              std::int64_t k, bool is_sigmoid, bool renormalize,
                                              double scale) {
  const Call call("route", logits);
  const ConstView rows = call.view("logits", logits);
  const Dims shape{size_or_none(rows.shape, 0), k};
  const auto weights = call.allocate(shape, DType::kFloat32);
  const auto experts = call.allocate_indices<std::int64_t>(shape);
  const Scoring scoring = is_sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax;
  route(weights.view, experts.values, rows, call.stream(),
        {scoring, renormalize, call.view("bias", bias), scale});
  return {weights.tensor, experts.tensor};
}

std::tuple<TorchTensor, TorchTensor, TorchTensor> sort_op(const TorchTensor& choices,
                                                          std::int64_t first, std::int64_t count) {
  Call call("sort_by_expert", choices);
  const IndexView given = call.indices("choices", choices);
  const auto workspace = call.workspace(sort_by_expert_workspace_bytes(given, count));
  const auto offsets = call.allocate_indices<std::int32_t>({count + 1});
  const auto tokens = call.allocate_indices<std::int32_t>({element_count(given.shape)});
  const auto places = call.allocate_indices<std::int32_t>(given.shape);
  sort_by_expert({offsets.values, tokens.values, places.values}, given, call.stream(),
                 {first, workspace});
  return {offsets.tensor, tokens.tensor, places.tensor};
}

TorchTensor gather_op(const TorchTensor& x, const TorchTensor& tokens) {
  const Call call("gather_rows", x);
  const ConstView all = call.view("x", x);
  const IndexView wanted = call.indices("tokens", tokens);
  const auto out =
      call.allocate({size_or_none(wanted.shape, 0), size_or_none(all.shape, 1)}, all.dtype);
  gather_rows(out.view, all, wanted, call.stream());
  return out.tensor;
}

// An operand is plain if it has no scale. `places` is for the gradient.
TorchTensor grouped_linear_op(const TorchTensor& x, const TorchTensor& weight,
                              const OptionalTensor& bias, const TorchTensor& offsets,
                              const OptionalTensor& tokens, const OptionalTensor& /*places*/,
                              const OptionalTensor& x_scale, const OptionalTensor& weight_scale,
                              ScalarType dtype, bool gates, bool clears) {
  Call call("grouped_linear", x);
  const auto operand = [&](const std::string& name, const TorchTensor& data,
                           const OptionalTensor& scale, Scheme scheme) -> Operand {
    if (!scale) return ConstView(call.view(name, data));
    return ConstQuantizedView(call.view(name + "'s ", data, *scale, static_cast<int>(scheme)));
  };
  const Operand left = operand("x", x, x_scale, Scheme::kGroup);
  const Operand right = operand("weight", weight, weight_scale, Scheme::kBlock);
  const IndexView starts = call.indices("offsets", offsets);
  GroupedOptions options{
      .bias = call.view("bias", bias), .tokens = call.indices("tokens", tokens), .clears = clears};
  if (gates) options.gate = Activation::kSiluMul;
  const TorchTensor& rows = tokens ? *tokens : x;
  const std::int64_t n = weight.dim() == 3 ? weight.size(1) : 0;
  const auto out = call.allocate({rows.dim() > 0 ? rows.size(0) : 0, gates ? n / 2 : n},
                                 call.dtype("dtype", dtype));
  options.workspace =
      call.workspace(grouped_linear_workspace_bytes(out.view, left, right, starts, options));
  grouped_linear(out.view, left, right, starts, call.stream(), options);
  return out.tensor;
}

TorchTensor weight_gradient_op(const TorchTensor& gradient, const TorchTensor& x,
                               const TorchTensor& offsets) {
  const Call call("grouped_weight_gradient", x);
  const ConstView left = call.view("gradient", gradient);
  const ConstView right = call.view("x", x);
  const IndexView starts = call.indices("offsets", offsets);
  const std::int64_t experts = std::max<std::int64_t>(size_or_none(starts.shape, 0) - 1, 0);
  const auto out = call.allocate(
      {experts, size_or_none(left.shape, 1), size_or_none(right.shape, 1)}, right.dtype);
  grouped_weight_gradient(out.view, left, right, starts, call.stream());
  return out.tensor;
}

TorchTensor combine_op(const TorchTensor& rows, const OptionalTensor& weights,
                       const TorchTensor& places, const TorchTensor& offsets, std::int64_t shards) {
  const Call call("combine", rows);
  const ConstView terms = call.view("rows", rows);
  const IndexView chosen = call.indices("places", places);
  const auto out =
      call.allocate({size_or_none(chosen.shape, 0), size_or_none(terms.shape, 1)}, terms.dtype);
  combine(out.view, terms, chosen, call.indices("offsets", offsets), call.stream(),
          {call.view("weights", weights), shards});
  return out.tensor;
}

std::tuple<TorchTensor, TorchTensor> combine_gradient_op(const TorchTensor& gradient,
                                                         const TorchTensor& rows,
                                                         const TorchTensor& weights,
                                                         const TorchTensor& places,
                                                         const TorchTensor& offsets) {
  const Call call("combine_backward", rows);
  const ConstView terms = call.view("rows", rows);
  const ConstView factors = call.view("weights", weights);
  const auto of_rows = call.allocate(terms.shape, terms.dtype);
  const auto of_weights = call.allocate(factors.shape, DType::kFloat32);
  combine_backward({of_rows.view, of_weights.view}, call.view("gradient", gradient), terms,
                   call.indices("places", places), call.indices("offsets", offsets), factors,
                   call.stream());
  return {of_rows.tensor, of_weights.tensor};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("route", boxed<route_op>);
  library.impl("sort_by_expert", boxed<sort_op>);
  library.impl("gather_rows", boxed<gather_op>);
  library.impl("grouped_linear", boxed<grouped_linear_op>);
  library.impl("grouped_weight_gradient", boxed<weight_gradient_op>);
  library.impl("combine", boxed<combine_op>);
  library.impl("combine_gradient", boxed<combine_gradient_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "route(Tensor logits, Tensor? bias, int k, bool is_sigmoid, bool renormalize, float scale) "
      "-> (Tensor, Tensor)");
  library.def("sort_by_expert(Tensor choices, int first, int count) -> (Tensor, Tensor, Tensor)");
  library.def("gather_rows(Tensor x, Tensor tokens) -> Tensor");
  library.def(
      "grouped_linear(Tensor x, Tensor weight, Tensor? bias, Tensor offsets, Tensor? tokens, "
      "Tensor? places, Tensor? x_scale, Tensor? weight_scale, ScalarType dtype, bool gates, "
      "bool clears) -> Tensor");
  library.def("grouped_weight_gradient(Tensor gradient, Tensor x, Tensor offsets) -> Tensor");
  library.def(
      "combine(Tensor rows, Tensor? weights, Tensor places, Tensor offsets, int shards) -> Tensor");
  library.def(
      "combine_gradient(Tensor gradient, Tensor rows, Tensor weights, Tensor places, "
      "Tensor offsets) -> (Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
