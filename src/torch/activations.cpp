// Three operators for each of kActivations: <name>, <name>_quantized and <name>_gradient. A gated
// one also has <name>_apart and <name>_apart_gradient, which take the gates and `up` as two
// tensors.
#include <string>
#include <tuple>

#include "core/format.h"
#include "samebits/activation.h"
#include "samebits/gradients.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

template <std::size_t kIndex>
TorchTensor plain_op(const TorchTensor& x) {
  constexpr ActivationInfo kInfo = kActivations[kIndex];
  const Call call(kInfo.name, x);
  const ConstView input = call.view("x", x);
  const auto out = call.allocate(kInfo.is_gated ? halved(input.shape) : input.shape, input.dtype);
  activate(kInfo.activation, as_row(out.view), kInfo.is_gated ? input : as_row(input),
           call.stream());
  return out.tensor;
}

template <std::size_t kIndex>
std::tuple<TorchTensor, TorchTensor> quantized_op(const TorchTensor& x, std::int64_t scheme,
                                                  const OptionalTensor& scale) {
  constexpr ActivationInfo kInfo = kActivations[kIndex];
  const Call call(kInfo.name, x);
  const ConstView input = call.view("x", x);
  const QuantizedResult out(call, kInfo.is_gated ? halved(input.shape) : input.shape, scheme,
                            scale);
  activate(kInfo.activation, out.view, input, call.stream());
  return {out.data, out.scale};
}

template <std::size_t kIndex>
TorchTensor gradient_op(const TorchTensor& gradient, const TorchTensor& x) {
  constexpr ActivationInfo kInfo = kActivations[kIndex];
  const Call call(kInfo.name, x);
  const ConstView input = call.view("x", x);
  const auto of_x = call.allocate(input.shape, input.dtype);
  activate_backward(kInfo.activation, as_row(of_x.view), as_row(call.view("gradient", gradient)),
                    as_row(input), call.stream());
  return of_x.tensor;
}

template <std::size_t kIndex>
TorchTensor apart_op(const TorchTensor& gate, const TorchTensor& up) {
  constexpr ActivationInfo kInfo = kActivations[kIndex];
  const Call call(kInfo.name, gate);
  const ConstView input = call.view("gate", gate);
  const auto out = call.allocate(input.shape, input.dtype);
  activate(kInfo.activation, out.view, input, call.view("up", up), call.stream());
  return out.tensor;
}

template <std::size_t kIndex>
std::tuple<TorchTensor, TorchTensor> apart_gradient_op(const TorchTensor& gradient,
                                                       const TorchTensor& gate,
                                                       const TorchTensor& up) {
  constexpr ActivationInfo kInfo = kActivations[kIndex];
  const Call call(kInfo.name, gate);
  const ConstView input = call.view("gate", gate);
  const auto of_gate = call.allocate(input.shape, input.dtype);
  const auto of_up = call.allocate(input.shape, input.dtype);
  activate_backward(kInfo.activation, of_gate.view, of_up.view, call.view("gradient", gradient),
                    input, call.view("up", up), call.stream());
  return {of_gate.tensor, of_up.tensor};
}

template <std::size_t kIndex = 0>
void implement(torch::stable::detail::StableLibrary& library) {
  const std::string name(kActivations[kIndex].name);
  library.impl(name.c_str(), boxed<plain_op<kIndex>>);
  library.impl((name + "_quantized").c_str(), boxed<quantized_op<kIndex>>);
  library.impl((name + "_gradient").c_str(), boxed<gradient_op<kIndex>>);
  if constexpr (kActivations[kIndex].is_gated) {
    library.impl((name + "_apart").c_str(), boxed<apart_op<kIndex>>);
    library.impl((name + "_apart_gradient").c_str(), boxed<apart_gradient_op<kIndex>>);
  }
  if constexpr (kIndex + 1 < kActivations.size()) implement<kIndex + 1>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  for (const ActivationInfo& info : kActivations) {
    const auto define = [&](std::string_view rest) {
      library.def(formatted("{}{}", info.name, rest).c_str());
    };
    define("(Tensor x) -> Tensor");
    define("_gradient(Tensor gradient, Tensor x) -> Tensor");
    define("_quantized(Tensor x, int scheme, Tensor? scale) -> (Tensor, Tensor)");
    if (!info.is_gated) continue;
    define("_apart(Tensor gate, Tensor up) -> Tensor");
    define("_apart_gradient(Tensor gradient, Tensor gate, Tensor up) -> (Tensor, Tensor)");
  }
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
