// Three operators for each of kActivations: <name>, <name>_quantized and <name>_gradient.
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

template <std::size_t kIndex = 0>
void implement(torch::stable::detail::StableLibrary& library) {
  const std::string name(kActivations[kIndex].name);
  library.impl(name.c_str(), boxed<plain_op<kIndex>>);
  library.impl((name + "_quantized").c_str(), boxed<quantized_op<kIndex>>);
  library.impl((name + "_gradient").c_str(), boxed<gradient_op<kIndex>>);
  if constexpr (kIndex + 1 < kActivations.size()) implement<kIndex + 1>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  for (const ActivationInfo& info : kActivations) {
    library.def(formatted("{}(Tensor x) -> Tensor", info.name).c_str());
    library.def(formatted("{}_gradient(Tensor gradient, Tensor x) -> Tensor", info.name).c_str());
    library.def(formatted("{}_quantized(Tensor x, int scheme, Tensor? scale) -> (Tensor, Tensor)",
                          info.name)
                    .c_str());
  }
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
