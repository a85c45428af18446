#include "samebits/matmul.h"

#include "tensors.h"

namespace samebits::binding {
namespace {

// The fastest kernel needs the left operand's K contiguous. Where each value is used this many
// times, as in a weight's gradient, a copy costs far less than the other kernel would.
TorchTensor with_contiguous_rows(const Call& call, std::string_view name, const TorchTensor& a,
                                 std::int64_t uses) {
  constexpr std::int64_t kWorthACopy = 256;
  if (uses < kWorthACopy || a.dim() < 2 || a.strides().back() <= 1 || !a.is_cuda() ||
      a.scalar_type() == ScalarType::Float || std::ranges::count(a.strides(), 0) > 0) {
    return a;
  }
  const ConstView view = call.view(name, a);
  TorchTensor copy = call.allocate(view.shape, view.dtype).tensor;
  torch::stable::copy_(copy, a);
  return copy;
}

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
        kept(with_contiguous_rows(call, "a", left, b.rank() > 1 ? b.shape[-1] : 1)),
        a(call.view("a", kept)),
        shape(matmul_shape(a.shape, b.shape)) {}

  TorchTensor run(const Call& call, DType dtype, const MatmulOptions& options) const {
    const auto out = call.allocate(shape, dtype);
    matmul(out.view, a, b, call.stream(), options);
    return out.tensor;
  }

  ConstView b;
  TorchTensor kept;
  ConstView a;
  Dims shape;
};

TorchTensor matmul_op(const TorchTensor& a, const TorchTensor& b, std::int64_t shards,
                      std::optional<ScalarType> out_dtype) {
  const Call call("matmul", a);
  const Product product(call, a, b);
  return product.run(call, call.dtype("out_dtype", out_dtype, product.a.dtype), {.shards = shards});
}

void matmul_out_op(const TorchTensor& a, const TorchTensor& b, std::int64_t shards,
                   TorchTensor out) {
  const Call call("matmul", a);
  const Product product(call, a, b);
  View to = call.view("out", out);
  if (to.shape == product.shape && (may_overlap(to, product.a) || may_overlap(to, product.b))) {
    torch::stable::copy_(out, product.run(call, to.dtype, {.shards = shards}));
    return;
  }
  to.data = out.mutable_data_ptr();  // which gives a lazy clone memory of its own
  matmul(to, product.a, product.b, call.stream(), {.shards = shards});
}

TorchTensor addmm_op(const TorchTensor& addend, const TorchTensor& a, const TorchTensor& b,
                     double beta, double alpha, std::optional<ScalarType> out_dtype) {
  const Call call("addmm", a);
  const Product product(call, a, b);
  return product.run(call, call.dtype("out_dtype", out_dtype, product.a.dtype),
                     {.addend = call.view("addend", addend), .alpha = alpha, .beta = beta});
}

TorchTensor linear_op(const TorchTensor& x, const TorchTensor& weight,
                      const std::optional<TorchTensor>& bias, std::int64_t shards,
                      std::optional<ScalarType> out_dtype) {
  const Call call("linear", x);
  const ConstView w = call.view("weight", weight);
  // If the ranks are wrong, `linear` says so before it looks at the output.
  const std::int64_t n = w.rank() == 2 ? w.shape[0] : 0;
  const TorchTensor kept = with_contiguous_rows(call, "x", x, n);
  const ConstView input = call.view("x", kept);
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
