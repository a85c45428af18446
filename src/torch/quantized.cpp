// The operators that make or take quantized tensors. A scheme is passed as a Scheme's value.
#include <tuple>

#include "samebits/samebits.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

using DataAndScale = std::tuple<TorchTensor, TorchTensor>;

DataAndScale quantize_op(const TorchTensor& x, std::int64_t scheme, const OptionalTensor& scale) {
  const Call call("quantize", x);
  const ConstView input = call.view("x", x);
  const QuantizedResult out(call, input.shape, scheme, scale);
  quantize(out.view, input, call.stream());
  return {out.data, out.scale};
}

DataAndScale rms_norm_op(const TorchTensor& x, const OptionalTensor& weight, double eps,
                         std::int64_t scheme, const OptionalTensor& scale) {
  const Call call("rms_norm", x);
  const ConstView input = call.view("x", x);
  const QuantizedResult out(call, input.shape, scheme, scale);
  rms_norm(out.view, input, call.stream(), {call.view("weight", weight), eps});
  return {out.data, out.scale};
}

std::tuple<TorchTensor, TorchTensor, TorchTensor> add_rms_norm_op(const TorchTensor& x,
                                                                  const TorchTensor& residual,
                                                                  const OptionalTensor& weight,
                                                                  double eps, std::int64_t scheme,
                                                                  const OptionalTensor& scale) {
  const Call call("add_rms_norm", x);
  const ConstView input = call.view("x", x);
  const QuantizedResult out(call, input.shape, scheme, scale);
  const auto total = call.allocate(input.shape, input.dtype);
  add_rms_norm(out.view, total.view, input, call.view("residual", residual), call.stream(),
               {call.view("weight", weight), eps});
  return {out.data, out.scale, total.tensor};
}

TorchTensor dequantize_op(const TorchTensor& data, const TorchTensor& scale, std::int64_t scheme,
                          ScalarType dtype) {
  const Call call("dequantize", data);
  const ConstQuantizedView input = call.view("", data, scale, scheme);
  const auto out = call.allocate(input.data.shape, call.dtype("dtype", dtype));
  dequantize(out.view, input, call.stream());
  return out.tensor;
}

// x is plain if it has no scale.
TorchTensor linear_op(const TorchTensor& x, const OptionalTensor& x_scale, std::int64_t x_scheme,
                      const TorchTensor& weight, const TorchTensor& weight_scale,
                      std::int64_t weight_scheme, const OptionalTensor& bias, std::int64_t shards,
                      ScalarType out_dtype) {
  Call call("linear", x);
  const ConstQuantizedView w = call.view("weight's ", weight, weight_scale, weight_scheme);
  const auto run = [&](const auto& input, Dims shape) {
    // If the ranks are wrong, `linear` says so before it looks at the output.
    if (shape.size() > 0) shape[-1] = w.data.rank() == 2 ? w.data.shape[0] : 0;
    const auto out = call.allocate(shape, call.dtype("out_dtype", out_dtype));
    linear(out.view, input, w, call.stream(),
           {.bias = call.view("bias", bias),
            .shards = shards,
            .workspace = call.workspace(linear_workspace_bytes(input, w))});
    return out.tensor;
  };
  if (x_scale) {
    const ConstQuantizedView input = call.view("x's ", x, *x_scale, x_scheme);
    return run(input, input.data.shape);
  }
  const ConstView input = call.view("x", x);
  return run(input, input.shape);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize", boxed<quantize_op>);
  library.impl("rms_norm_quantized", boxed<rms_norm_op>);
  library.impl("add_rms_norm_quantized", boxed<add_rms_norm_op>);
  library.impl("dequantize", boxed<dequantize_op>);
  library.impl("linear_quantized", boxed<linear_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def("quantize(Tensor x, int scheme, Tensor? scale) -> (Tensor, Tensor)");
  library.def(
      "rms_norm_quantized(Tensor x, Tensor? weight, float eps, int scheme, Tensor? scale) "
      "-> (Tensor, Tensor)");
  library.def(
      "add_rms_norm_quantized(Tensor x, Tensor residual, Tensor? weight, float eps, int scheme, "
      "Tensor? scale) -> (Tensor, Tensor, Tensor)");
  library.def("dequantize(Tensor data, Tensor scale, int scheme, ScalarType dtype) -> Tensor");
  library.def(
      "linear_quantized(Tensor x, Tensor? x_scale, int x_scheme, Tensor weight, "
      "Tensor weight_scale, int weight_scheme, Tensor? bias, int shards, ScalarType out_dtype) "
      "-> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
