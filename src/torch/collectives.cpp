// What the package's transports are made of. They take contiguous tensors, and have no gradient and
// no place in a compiled graph: the operators that do are in Python, above both transports.
#include <tuple>

#include "groups.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

std::optional<DType> accumulator(bool widens) {
  return widens ? std::optional(DType::kFloat32) : std::nullopt;
}

void all_reduce_op(const TorchTensor& out, const TorchTensor& x, std::int64_t group, bool widens) {
  const Call call("all_reduce", x);
  find_group("all_reduce", group)
      ->all_reduce(call.view("out", out), call.view("x", x), call.stream(), {accumulator(widens)});
}

void reduce_scatter_op(const TorchTensor& out, const TorchTensor& x, std::int64_t group,
                       bool widens) {
  const Call call("reduce_scatter", x);
  const auto found = find_group("reduce_scatter", group);
  if (x.scalar_type() == ScalarType::Long) {
    return found->reduce_scatter_integers(call.integers("out", out), call.integers("x", x),
                                          call.stream());
  }
  found->reduce_scatter(call.view("out", out), call.view("x", x), call.stream(),
                        {accumulator(widens)});
}

void all_gather_op(const TorchTensor& out, const TorchTensor& x, std::int64_t group) {
  const Call call("all_gather", x);
  find_group("all_gather", group)
      ->all_gather(call.view_of_any("out", out), call.view_of_any("x", x), call.stream());
}

// Returns the data, the scale and the total; those that there are not are empty.
std::tuple<TorchTensor, TorchTensor, TorchTensor> reduce_scatter_norm_op(
    const TorchTensor& x, const OptionalTensor& weight, double eps, const OptionalTensor& residual,
    std::optional<std::int64_t> scheme, const OptionalTensor& scale, bool gather,
    std::int64_t number, bool widens) {
  Call call("reduce_scatter_norm", x);
  const auto group = find_group("reduce_scatter_norm", number);
  const ConstView input = call.view("x", x);
  const auto known = scheme ? std::optional(static_cast<Scheme>(*scheme)) : std::nullopt;
  ReduceNormOptions options{.weight = call.view("weight", weight),
                            .eps = eps,
                            .residual = call.view("residual", residual),
                            .gather = gather,
                            .accumulate = accumulator(widens),
                            .workspace = call.workspace(
                                group->reduce_scatter_norm_workspace_bytes(input, known, gather))};
  Dims own = input.shape;
  own[0] = rows_per_rank(own[0], group->world_size());
  const auto total = call.allocate(options.residual ? own : Dims{0}, input.dtype);
  if (options.residual) options.total = total.view;
  const Dims& shape = gather ? input.shape : own;
  if (scheme) {
    const QuantizedResult out(call, shape, *scheme, scale);
    group->reduce_scatter_norm(out.view, input, call.stream(), options);
    return {out.data, out.scale, total.tensor};
  }
  const auto out = call.allocate(shape, input.dtype);
  group->reduce_scatter_norm(out.view, input, call.stream(), options);
  return {out.tensor, call.allocate({0}, DType::kFloat32).tensor, total.tensor};
}

// An operand is plain if it has no scale.
TorchTensor linear_op(const TorchTensor& x, const OptionalTensor& x_scale, std::int64_t x_scheme,
                      const TorchTensor& weight, const OptionalTensor& weight_scale,
                      std::int64_t weight_scheme, const OptionalTensor& bias, std::int64_t shards,
                      ScalarType out_dtype, bool scatters, std::int64_t number) {
  const std::string_view op = scatters ? "linear_reduce_scatter" : "linear_all_reduce";
  Call call(op, x);
  const auto group = find_group(op, number);
  const Operand left =
      x_scale ? Operand(call.view("x's ", x, *x_scale, x_scheme)) : Operand(call.view("x", x));
  const Operand right = weight_scale
                            ? Operand(call.view("weight's ", weight, *weight_scale, weight_scheme))
                            : Operand(call.view("weight", weight));
  Dims shape = call.view_of_any("x", x).shape;
  shape[-1] = weight.size(0);
  if (scatters) shape[0] = rows_per_rank(shape[0], group->world_size());
  const auto out = call.allocate(shape, call.dtype("out_dtype", out_dtype));
  ParallelLinearOptions options{.bias = call.view("bias", bias)};
  const auto bytes = scatters ? &Group::linear_reduce_scatter_workspace_bytes
                              : &Group::linear_all_reduce_workspace_bytes;
  options.workspace = call.workspace((*group.*bytes)(out.view, left, right, shards, options));
  const auto run = scatters ? &Group::linear_reduce_scatter : &Group::linear_all_reduce;
  (*group.*run)(out.view, left, right, shards, call.stream(), options);
  return out.tensor;
}

void sum_parts_op(const TorchTensor& out, const TorchTensor& parts, bool widens) {
  const Call call("sum_parts", parts);
  sum_parts(call.view("out", out), call.view("parts", parts), call.stream(), {accumulator(widens)});
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("heap_all_reduce", boxed<all_reduce_op>);
  library.impl("heap_reduce_scatter", boxed<reduce_scatter_op>);
  library.impl("heap_all_gather", boxed<all_gather_op>);
  library.impl("heap_reduce_scatter_norm", boxed<reduce_scatter_norm_op>);
  library.impl("heap_linear", boxed<linear_op>);
  library.impl("sum_parts", boxed<sum_parts_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def("heap_all_reduce(Tensor(a!) out, Tensor x, int group, bool widens) -> ()");
  library.def("heap_reduce_scatter(Tensor(a!) out, Tensor x, int group, bool widens) -> ()");
  library.def("heap_all_gather(Tensor(a!) out, Tensor x, int group) -> ()");
  library.def(
      "heap_reduce_scatter_norm(Tensor x, Tensor? weight, float eps, Tensor? residual, "
      "int? scheme, Tensor? scale, bool gather, int group, bool widens) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "heap_linear(Tensor x, Tensor? x_scale, int x_scheme, Tensor weight, Tensor? weight_scale, "
      "int weight_scheme, Tensor? bias, int shards, ScalarType out_dtype, bool scatters, "
      "int group) -> Tensor");
  library.def("sum_parts(Tensor(a!) out, Tensor parts, bool widens) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
