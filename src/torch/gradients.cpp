#include "samebits/gradients.h"

#include <tuple>

#include "tensors.h"

namespace samebits::binding {
namespace {

TorchTensor softcap_gradient_op(const TorchTensor& gradient, const TorchTensor& x, double cap,
                                ScalarType dtype) {
  const Call call("softcap_backward", x);
  const ConstView input = call.view("x", x);
  const auto of_x = call.allocate(input.shape, call.dtype("dtype", dtype));
  softcap_backward(as_row(of_x.view), as_row(call.view("gradient", gradient)), as_row(input), cap,
                   call.stream());
  return of_x.tensor;
}

TorchTensor norm_input_gradient(Call& call, const TorchTensor& gradient, const ConstView& x,
                                bool centers, NormGradientOptions options) {
  const auto of_x = call.allocate(x.shape, x.dtype);
  if (options.of_weight || options.weight_sums) {
    options.workspace = call.workspace(rms_norm_backward_workspace_bytes(x));
  }
  (centers ? layer_norm_backward : rms_norm_backward)(of_x.view, call.view("gradient", gradient), x,
                                                      call.stream(), options);
  return of_x.tensor;
}

// The weight's gradient is empty unless it is wanted.
std::tuple<TorchTensor, TorchTensor> norm_gradient_op(const TorchTensor& gradient,
                                                      const TorchTensor& x,
                                                      const OptionalTensor& weight,
                                                      const OptionalTensor& of_total, double eps,
                                                      bool centers, bool zero_centered,
                                                      bool wants_weight) {
  Call call(centers ? "layer_norm_backward" : "rms_norm_backward", x);
  const ConstView input = call.view("x", x);
  NormGradientOptions options{call.view("weight", weight), eps, call.view("of_total", of_total)};
  options.zero_centered = zero_centered;
  const ConstView like = options.weight.value_or(input);
  const auto of_weight = call.allocate(wants_weight ? like.shape : Dims{0}, like.dtype);
  if (wants_weight) options.of_weight = of_weight.view;
  return {norm_input_gradient(call, gradient, input, centers, options), of_weight.tensor};
}

TorchTensor add_norm_terms_op(const TorchTensor& sums, const TorchTensor& overflow,
                              std::int64_t unit_exponent, const TorchTensor& gradient,
                              const TorchTensor& x, const TorchTensor& weight,
                              const OptionalTensor& of_total, double eps, bool centers,
                              bool zero_centered) {
  Call call(centers ? "layer_norm_backward" : "rms_norm_backward", x);
  return norm_input_gradient(call, gradient, call.view("x", x), centers,
                             {.weight = call.view("weight", weight),
                              .eps = eps,
                              .of_total = call.view("of_total", of_total),
                              .zero_centered = zero_centered,
                              .weight_sums = call.sums(sums, overflow, unit_exponent)});
}

template <auto kBackward>
TorchTensor softmax_gradient_op(const TorchTensor& gradient, const TorchTensor& y, std::int64_t dim,
                                ScalarType dtype) {
  const Call call("softmax_backward", y);
  const auto rows = [&](const View& view) {
    return as_row(view).transpose(static_cast<int>(dim), -1);
  };
  const View result = call.view("y", y);
  const auto of_x = call.allocate(result.shape, call.dtype("dtype", dtype));
  kBackward(rows(of_x.view), rows(call.view("gradient", gradient)), rows(result), call.stream());
  return of_x.tensor;
}

TorchTensor embedding_gradient_op(const TorchTensor& gradient, const TorchTensor& sorted_tokens,
                                  const TorchTensor& order, std::int64_t vocabulary) {
  const Call call("embedding_backward", gradient);
  const ConstView rows = as_row(call.view("gradient", gradient));
  const auto of_weight = call.allocate({vocabulary, rows.shape[-1]}, rows.dtype);
  embedding_backward(of_weight.view, rows, call.indices("sorted_tokens", sorted_tokens),
                     call.indices("order", order), call.stream());
  return of_weight.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("softcap_gradient", boxed<softcap_gradient_op>);
  library.impl("norm_gradient", boxed<norm_gradient_op>);
  library.impl("add_norm_terms", boxed<add_norm_terms_op>);
  library.impl("softmax_gradient", boxed<softmax_gradient_op<softmax_backward>>);
  library.impl("log_softmax_gradient", boxed<softmax_gradient_op<log_softmax_backward>>);
  library.impl("embedding_gradient", boxed<embedding_gradient_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def("softcap_gradient(Tensor gradient, Tensor x, float cap, ScalarType dtype) -> Tensor");
  library.def(
      "norm_gradient(Tensor gradient, Tensor x, Tensor? weight, Tensor? of_total, float eps, "
      "bool centers, bool zero_centered, bool wants_weight) -> (Tensor, Tensor)");
  library.def(
      "add_norm_terms(Tensor(a!) sums, Tensor(b!) overflow, int unit_exponent, Tensor gradient, "
      "Tensor x, Tensor weight, Tensor? of_total, float eps, bool centers, bool zero_centered) "
      "-> Tensor");
  library.def("softmax_gradient(Tensor gradient, Tensor y, int dim, ScalarType dtype) -> Tensor");
  library.def(
      "log_softmax_gradient(Tensor gradient, Tensor y, int dim, ScalarType dtype) -> Tensor");
  library.def(
      "embedding_gradient(Tensor gradient, Tensor sorted_tokens, Tensor order, int vocabulary) "
      "-> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
