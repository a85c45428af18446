#include "samebits/adamw.h"
#include "samebits/exact_sums.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

void add_products_op(const TorchTensor& sums, const TorchTensor& overflow, std::int64_t unit,
                     const TorchTensor& gradient, const TorchTensor& x, const TorchTensor& starts,
                     const TorchTensor& ends) {
  const Call call("add_products", x);
  add_products(call.sums(sums, overflow, unit), call.view("gradient", gradient), call.view("x", x),
               call.indices("starts", starts), call.indices("ends", ends), call.stream());
}

void add_rows_op(const TorchTensor& sums, const TorchTensor& overflow, std::int64_t unit,
                 const TorchTensor& terms, const OptionalTensor& targets,
                 const OptionalTensor& factors) {
  const Call call("add_rows", terms);
  add_rows(call.sums(sums, overflow, unit), call.view("terms", terms), call.stream(),
           {call.indices("targets", targets), call.view("factors", factors)});
}

TorchTensor read_sums_op(const TorchTensor& sums, const TorchTensor& overflow, std::int64_t unit,
                         ScalarType dtype) {
  const Call call("read_sums", sums);
  const ExactSums given = call.sums(sums, overflow, unit);
  const auto out = call.allocate(given.shape, call.dtype("dtype", dtype));
  read_sums(out.view, given, call.stream());
  return out.tensor;
}

void add_squares_op(const TorchTensor& limbs, const TorchTensor& x, const TorchTensor& largest) {
  const Call call("add_squares", x);
  add_squares(call.integers("limbs", limbs), call.view("x", x), call.view("largest", largest),
              call.stream());
}

// A trace calls this for each module, so it spares that an allocation, a slice and a reshape.
void row_checksums_op(const TorchTensor& table, std::int64_t place, const TorchTensor& x,
                      const TorchTensor& factors) {
  const Call call("row_checksums", x);
  ConstView rows = as_row(call.view("x", x));
  if (rows.rank() == 3 && rows.is_contiguous()) {
    rows = {rows.data, rows.dtype, rows.device, {rows.shape[0] * rows.shape[1], rows.shape[2]}};
  }
  const std::span<std::int64_t> all = call.integers("table", table);
  if (table.dim() != 2 || place < 0 || place >= table.size(0)) {
    throw Error("row_checksums: place is not a row of the table");
  }
  row_checksums(all.subspan(place * table.size(1), table.size(1)), rows,
                call.indices("factors", factors), call.stream());
}

void adamw_op(const TorchTensor& weight, const TorchTensor& gradient, const TorchTensor& mean,
              const TorchTensor& mean_square, const OptionalTensor& master,
              const OptionalTensor& largest, std::int64_t step, double learning_rate, double beta1,
              double beta2, double eps, double weight_decay, bool maximize) {
  const Call call("adamw", weight);
  AdamWState state{call.output("exp_avg", mean), call.output("exp_avg_sq", mean_square)};
  if (master) state.master = call.output("master", *master);
  if (largest) state.largest_mean_square = call.output("max_exp_avg_sq", *largest);
  adamw(call.output("weight", weight), call.view("gradient", gradient), state, call.stream(),
        {step, learning_rate, beta1, beta2, eps, weight_decay, maximize});
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("add_products", boxed<add_products_op>);
  library.impl("add_rows", boxed<add_rows_op>);
  library.impl("read_sums", boxed<read_sums_op>);
  library.impl("add_squares", boxed<add_squares_op>);
  library.impl("row_checksums", boxed<row_checksums_op>);
  library.impl("adamw", boxed<adamw_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "add_products(Tensor(a!) sums, Tensor(b!) overflow, int unit_exponent, Tensor gradient, "
      "Tensor x, Tensor starts, Tensor ends) -> ()");
  library.def(
      "add_rows(Tensor(a!) sums, Tensor(b!) overflow, int unit_exponent, Tensor terms, "
      "Tensor? targets, Tensor? factors) -> ()");
  library.def(
      "read_sums(Tensor sums, Tensor overflow, int unit_exponent, ScalarType dtype) -> Tensor");
  library.def("add_squares(Tensor(a!) limbs, Tensor x, Tensor largest) -> ()");
  library.def("row_checksums(Tensor(a!) table, int place, Tensor x, Tensor factors) -> ()");
  library.def(
      "adamw(Tensor(a!) weight, Tensor gradient, Tensor(b!) mean, Tensor(c!) mean_square, "
      "Tensor(d!)? master, Tensor(e!)? largest, int step, float learning_rate, float beta1, "
      "float beta2, float eps, float weight_decay, bool maximize) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
