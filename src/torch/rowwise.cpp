#include <tuple>

#include "core/format.h"
#include "samebits/activation.h"
#include "samebits/norm.h"
#include "samebits/reduce.h"
#include "samebits/softmax.h"
#include "tensors.h"

namespace samebits::binding {
namespace {

TorchTensor softcap_op(const TorchTensor& x, double cap) {
  const Call call("softcap", x);
  const ConstView input = call.view("x", x);
  const auto out = call.allocate(input.shape, input.dtype);
  softcap(as_row(out.view), as_row(input), cap, call.stream());
  return out.tensor;
}

TorchTensor add_op(const TorchTensor& x, const TorchTensor& residual) {
  const Call call("add", x);
  const ConstView input = call.view("x", x);
  const auto out = call.allocate(input.shape, input.dtype);
  add(out.view, input, call.view("residual", residual), call.stream());
  return out.tensor;
}

TorchTensor rms_norm_op(const TorchTensor& x, const std::optional<TorchTensor>& weight,
                        double eps) {
  const Call call("rms_norm", x);
  const ConstView input = call.view("x", x);
  const auto out = call.allocate(input.shape, input.dtype);
  rms_norm(out.view, input, call.stream(), {call.view("weight", weight), eps});
  return out.tensor;
}

std::tuple<TorchTensor, TorchTensor> add_rms_norm_op(const TorchTensor& x,
                                                     const TorchTensor& residual,
                                                     const std::optional<TorchTensor>& weight,
                                                     double eps) {
  const Call call("add_rms_norm", x);
  const ConstView input = call.view("x", x);
  const auto out = call.allocate(input.shape, input.dtype);
  const auto total = call.allocate(input.shape, input.dtype);
  add_rms_norm(out.view, total.view, input, call.view("residual", residual), call.stream(),
               {call.view("weight", weight), eps});
  return {out.tensor, total.tensor};
}

template <bool kLog>
TorchTensor softmax_op(const TorchTensor& x, std::int64_t dim,
                       std::optional<ScalarType> out_dtype) {
  constexpr std::string_view kOp = kLog ? "log_softmax" : "softmax";
  const Call call(kOp, x);
  const ConstView whole = call.view("x", x);
  const auto out = call.allocate(whole.shape, call.dtype("dtype", out_dtype, whole.dtype));
  const ConstView input = as_row(whole);
  if (dim < -input.rank() || dim >= input.rank()) {
    throw Error(formatted("{}: dim={}, but x has shape {}", kOp, dim, to_string(input.shape)));
  }
  const int along = static_cast<int>(dim);
  (kLog ? log_softmax : softmax)(as_row(out.view).transpose(along, -1), input.transpose(along, -1),
                                 call.stream());
  return out.tensor;
}

// Whether this is a sum down the columns of a matrix.
bool runs_across_rows(const ConstView& x) {
  return x.rank() > 1 && x.strides[-2] == 1 && x.strides[-1] > 1;
}

// The fp32 sums of segments of each row. They are subtrees, so reducing them gives the same bits.
Call::Result segment_sums(const Call& call, const ConstView& x, std::int64_t segment) {
  const std::int64_t whole = x.shape[-1] / segment;
  const std::int64_t rest = x.shape[-1] % segment;
  const auto sum_segments = [&](const View& sums, std::int64_t first, std::int64_t count,
                                std::int64_t length) {
    ConstView segments = x.narrow(-1, first * segment, count * length);
    segments.shape[-1] = count;
    segments.shape.push_back(length);
    segments.strides[-1] *= segment;
    segments.strides.push_back(x.strides[-1]);
    View out = sums.narrow(-1, first, count);
    if (runs_across_rows(x)) {  // neighbouring threads then read neighbouring values
      segments = segments.transpose(-2, -3);
      out = out.transpose(-1, -2);
    }
    sum(out, segments, call.stream());
  };
  Dims shape = x.shape;
  shape[-1] = whole + (rest > 0 ? 1 : 0);
  auto sums = call.allocate(shape, DType::kFloat32);
  sum_segments(sums.view, 0, whole, segment);
  if (rest > 0) sum_segments(sums.view, whole, 1, rest);
  return sums;
}

// Along the last dimension.
template <bool kMean>
TorchTensor reduce_op(const TorchTensor& x, std::optional<ScalarType> out_dtype) {
  const Call call(kMean ? "mean" : "sum", x);
  ConstView rows = as_row(call.view("x", x));
  const std::int64_t width = rows.shape[-1];
  const auto out = call.allocate(Dims(std::span(rows.shape.begin(), rows.shape.end() - 1)),
                                 call.dtype("dtype", out_dtype, rows.dtype));
  std::optional<Call::Result> sums;
  const std::int64_t segment = runs_across_rows(rows) ? 128 : 8192;
  const std::int64_t longest_whole = runs_across_rows(rows) ? 128 : 1 << 18;
  if (width > longest_whole && rows.rank() < Dims::kCapacity) {
    rows = sums.emplace(segment_sums(call, rows, segment)).view;
  }
  if (kMean) {
    mean(out.view, rows, call.stream(), {.count = width});
  } else {
    sum(out.view, rows, call.stream());
  }
  return out.tensor;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("softcap", boxed<softcap_op>);
  library.impl("add", boxed<add_op>);
  library.impl("rms_norm", boxed<rms_norm_op>);
  library.impl("add_rms_norm", boxed<add_rms_norm_op>);
  library.impl("softmax", boxed<softmax_op<false>>);
  library.impl("log_softmax", boxed<softmax_op<true>>);
  library.impl("sum", boxed<reduce_op<false>>);
  library.impl("mean", boxed<reduce_op<true>>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def("softcap(Tensor x, float cap) -> Tensor");
  library.def("add(Tensor x, Tensor residual) -> Tensor");
  library.def("rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor");
  library.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)");
  library.def("softmax(Tensor x, int dim, ScalarType? out_dtype) -> Tensor");
  library.def("log_softmax(Tensor x, int dim, ScalarType? out_dtype) -> Tensor");
  library.def("sum(Tensor x, ScalarType? out_dtype) -> Tensor");
  library.def("mean(Tensor x, ScalarType? out_dtype) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
