// The norms that round once, after their weight: LayerNorm, which `centers` its row, and RMSNorm
// with a zero-centered weight. Without a residual, the total that they return is empty.
#include <tuple>

#include "core/format.h"
#include "samebits/norm.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

class Norm {
 public:
  Norm(const TorchTensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
       const OptionalTensor& bias, double eps, bool centers, bool zero_centered)
      : call(centers ? (residual ? "add_layer_norm" : "layer_norm")
                     : (residual ? "add_rms_norm" : "rms_norm"),
             x),
        x(call.view("x", x)),
        residual_(call.view("residual", residual)),
        options_{call.view("weight", weight), call.view("bias", bias), eps, zero_centered},
        centers_(centers) {
    if (bias && !centers) throw Error("rms_norm: it has no bias; use layer_norm");
  }

  // Returns the total.
  template <class Out>
  TorchTensor write(const Out& out) const {
    const auto total = call.allocate(residual_ ? x.shape : Dims{0}, x.dtype);
    const NormOptions rms{options_.weight, options_.eps, options_.zero_centered};
    if (residual_) {
      centers_ ? add_layer_norm(out, total.view, x, *residual_, call.stream(), options_)
               : add_rms_norm(out, total.view, x, *residual_, call.stream(), rms);
    } else {
      centers_ ? layer_norm(out, x, call.stream(), options_) : rms_norm(out, x, call.stream(), rms);
    }
    return total.tensor;
  }

  const Call call;
  const ConstView x;

 private:
  std::optional<ConstView> residual_;
  LayerNormOptions options_;
  bool centers_;
};

std::tuple<TorchTensor, TorchTensor> plain_op(const TorchTensor& x, const OptionalTensor& residual,
                                              const OptionalTensor& weight,
                                              const OptionalTensor& bias, double eps, bool centers,
                                              bool zero_centered) {
  const Norm norm(x, residual, weight, bias, eps, centers, zero_centered);
  const auto out = norm.call.allocate(norm.x.shape, norm.x.dtype);
  return {out.tensor, norm.write(out.view)};
}

std::tuple<TorchTensor, TorchTensor, TorchTensor> quantized_op(
    const TorchTensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
    const OptionalTensor& bias, double eps, bool centers, bool zero_centered, std::int64_t scheme,
    const OptionalTensor& scale) {
  const Norm norm(x, residual, weight, bias, eps, centers, zero_centered);
  const QuantizedResult out(norm.call, norm.x.shape, scheme, scale);
  return {out.data, out.scale, norm.write(out.view)};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("affine_norm", boxed<plain_op>);
  library.impl("affine_norm_quantized", boxed<quantized_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  constexpr std::string_view kArguments =
      "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centers, "
      "bool zero_centered";
  library.def(formatted("affine_norm({}) -> (Tensor, Tensor)", kArguments).c_str());
  library.def(formatted("affine_norm_quantized({}, int scheme, Tensor? scale) "
                        "-> (Tensor, Tensor, Tensor)",
                        kArguments)
                  .c_str());
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
