#include "samebits/matmul.h"

#include "tensors.h"

namespace samebits::binding {
namespace {

// Whether it is a matrix of 16-bit values with K outermost, in whole pieces of 16 bytes.
bool lies_across_k(const ConstView& view, int k) {
  return view.rank() == 2 && view.strides[1 - k] == 1 && view.strides[k] % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
}

// The fastest kernel needs the left operand's K contiguous, unless both operands lie across K, as
// for a weight's gradient. Where each value is used often, a copy costs far less than the other
// kernel would. `k` says which of the right operand's last two dimensions K is.
class LeftOperand {
 public:
  LeftOperand(const Call& call, std::string_view name, const TorchTensor& tensor,
              const ConstView& right, int k)
      : view(call.view(name, tensor)) {
    constexpr std::int64_t kUsesWorthACopy = 256;
    if (view.rank() < 2 || view.strides[-1] <= 1 || view.device.type != DeviceType::kCuda ||
        view.dtype == DType::kFloat32 || std::ranges::count(view.strides, 0) > 0 ||
        right.rank() < 2 || right.shape[-1 - k] < kUsesWorthACopy ||
        (lies_across_k(view, 1) && view.shape[0] % 8 == 0 && lies_across_k(right, k))) {
      return;
    }
    auto copy = call.allocate(view.shape, view.dtype);
    copy_ = torch::stable::copy_(copy.tensor, tensor);
    view = copy.view;
  }

  ConstView view;

 private:
  OptionalTensor copy_;
};

// Whether the ranges of memory that two views span have anything in common.
bool may_overlap(const ConstView& a, const ConstView& b) {
  const auto start = [](const ConstView& view) {
    return reinterpret_cast<std::uintptr_t>(view.data);
  };
  const auto end = [&](const ConstView& view) {
    std::int64_t last = 0;
    for (int dim = 0; dim < view.rank(); ++dim) last += (view.shape[dim] - 1) * view.strides[dim];
    return start(view) + (last + 1) * size_of(view.dtype);
  };
  return a.count() > 0 && b.count() > 0 && start(a) < end(b) && start(b) < end(a);
}

// The operands of a @ b.
struct Product {
  Product(const Call& call, const TorchTensor& left, const TorchTensor& right)
      : b(call.view("b", right)),
        a(call, "a", left, b, 0),
        shape(matmul_shape(a.view.shape, b.shape)) {}

  TorchTensor run(const Call& call, DType dtype, const MatmulOptions& options) const {
    const auto out = call.allocate(shape, dtype);
    matmul(out.view, a.view, b, call.stream(), options);
    return out.tensor;
  }

  ConstView b;
  LeftOperand a;
  Dims shape;
};

TorchTensor matmul_op(const TorchTensor& a, const TorchTensor& b, std::int64_t shards,
                      std::optional<ScalarType> out_dtype) {
  const Call call("matmul", a);
  const Product product(call, a, b);
  return product.run(call, call.dtype("out_dtype", out_dtype, product.a.view.dtype),
                     {.shards = shards});
}

void matmul_out_op(const TorchTensor& a, const TorchTensor& b, std::int64_t shards,
                   TorchTensor out) {
  const Call call("matmul", a);
  const Product product(call, a, b);
  View to = call.view("out", out);
  if (to.shape == product.shape &&
      (may_overlap(to, product.a.view) || may_overlap(to, product.b))) {
    torch::stable::copy_(out, product.run(call, to.dtype, {.shards = shards}));
    return;
  }
  to.data = out.mutable_data_ptr();  // which gives a lazy clone memory of its own
  matmul(to, product.a.view, product.b, call.stream(), {.shards = shards});
}

TorchTensor addmm_op(const TorchTensor& addend, const TorchTensor& a, const TorchTensor& b,
                     double beta, double alpha, std::optional<ScalarType> out_dtype) {
  const Call call("addmm", a);
  const Product product(call, a, b);
  return product.run(call, call.dtype("out_dtype", out_dtype, product.a.view.dtype),
                     {.addend = call.view("addend", addend), .alpha = alpha, .beta = beta});
}

TorchTensor linear_op(const TorchTensor& x, const TorchTensor& weight,
                      const std::optional<TorchTensor>& bias, std::int64_t shards,
                      std::optional<ScalarType> out_dtype) {
  const Call call("linear", x);
  const ConstView w = call.view("weight", weight);
  // If the ranks are wrong, `linear` says so before it looks at the output.
  const std::int64_t n = w.rank() == 2 ? w.shape[0] : 0;
  const LeftOperand left(call, "x", x, w, 1);
  const ConstView& input = left.view;
  Dims shape = input.shape;
  if (input.rank() > 0) shape[-1] = n;
  const auto out = call.allocate(shape, call.dtype("out_dtype", out_dtype, input.dtype));
  linear(out.view, input, w, call.stream(), {.bias = call.view("bias", bias), .shards = shards});
  return out.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", boxed<matmul_op>);
  library.impl("matmul_out", boxed<matmul_out_op>);
  library.impl("addmm", boxed<addmm_op>);
  library.impl("linear", boxed<linear_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def("matmul(Tensor a, Tensor b, int shards, ScalarType? out_dtype) -> Tensor");
  library.def("matmul_out(Tensor a, Tensor b, int shards, Tensor(a!) out) -> ()");
  library.def(
      "addmm(Tensor addend, Tensor a, Tensor b, float beta, float alpha, ScalarType? out_dtype) "
      "-> Tensor");
  library.def(
      "linear(Tensor x, Tensor weight, Tensor? bias, int shards, ScalarType? out_dtype) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
