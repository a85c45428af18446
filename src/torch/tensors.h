// PyTorch's tensors as the library's views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <string_view>

#include "errors.h"
#include "samebits/exact_sums.h"
#include "samebits/indices.h"
#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits::binding {

using torch::headeronly::ScalarType;
using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

// As in PyTorch, a scalar is a row of one.
template <class Void>
BasicView<Void> as_row(BasicView<Void> view) {
  if (view.rank() == 0) view.shape = view.strides = {1};
  return view;
}

// The shape of silu_mul's result. If there is none, silu_mul says why.
inline Dims halved(Dims shape) {
  if (shape.size() > 0) shape[-1] /= 2;
  return shape;
}

// One call of an operator. It runs where its first tensor is: on PyTorch's current stream there, or
// on as many CPU threads as PyTorch has.
class Call {
 public:
  Call(std::string_view op, const TorchTensor& first);

  Stream stream() const { return stream_; }

  // These refuse a dtype other than bf16, fp16 and fp32, by the argument's name.
  View view(std::string_view name, const TorchTensor& tensor) const;
  std::optional<ConstView> view(std::string_view name,
                                const std::optional<TorchTensor>& tensor) const;
  // For a tensor that is written. A lazy clone first gets memory of its own.
  View output(std::string_view name, const TorchTensor& tensor) const {
    View result = view(name, tensor);
    result.data = tensor.mutable_data_ptr();
    return result;
  }
  DType dtype(std::string_view name, ScalarType type) const;
  DType dtype(std::string_view name, std::optional<ScalarType> type, DType otherwise) const {
    return type ? dtype(name, *type) : otherwise;
  }

  // `scheme` is a Scheme's value. `owner` is a prefix for the tensors' names.
  QuantizedView view(std::string_view owner, const TorchTensor& data, const TorchTensor& scale,
                     std::int64_t scheme) const;

  // That, or float8_e4m3fn, or uint8: whatever a tensor or its scales can be.
  View view_of_any(std::string_view name, const TorchTensor& tensor) const;

  // These refuse a dtype other than int32 and int64.
  IndexView indices(std::string_view name, const TorchTensor& tensor) const;
  std::optional<IndexView> indices(std::string_view name, const OptionalTensor& tensor) const;

  // These refuse what is not contiguous int64 on the call's device. They may be written.
  std::span<std::int64_t> integers(std::string_view name, const TorchTensor& tensor) const;
  ExactSums sums(const TorchTensor& values, const TorchTensor& overflow,
                 std::int64_t unit_exponent) const;

  struct Result {
    TorchTensor tensor;
    View view;
  };
  // Contiguous, from PyTorch's allocator.
  Result allocate(const Dims& shape, DType dtype) const;

  template <class Integer>
  struct IndexResult {
    TorchTensor tensor;
    std::span<Integer> values;
  };
  // Of int32 or int64.
  template <class Integer>
  IndexResult<Integer> allocate_indices(const Dims& shape) const {
    const TorchTensor tensor = sizeof(Integer) == 4
                                   ? empty(shape, aoti_torch_dtype_int32(), "int32")
                                   : empty(shape, aoti_torch_dtype_int64(), "int64");
    const auto count = static_cast<std::size_t>(element_count(shape));
    return {tensor, {static_cast<Integer*>(tensor.mutable_data_ptr()), count}};
  }

  // It is aligned, and lives as long as this call.
  std::span<std::byte> workspace(std::int64_t bytes);

 private:
  View view(std::string_view name, const TorchTensor& tensor, DType dtype) const;
  TorchTensor empty(const Dims& shape, std::int32_t type, std::string_view type_name) const;

  std::string_view op_;
  Device device_;
  Stream stream_;
  std::optional<TorchTensor> workspace_;
};

// An operator cannot return its own argument, so the scale that it returns is empty if it is given.
struct QuantizedResult {
  QuantizedResult(const Call& call, const Dims& shape, std::int64_t scheme,
                  const OptionalTensor& given)
      : data(call.allocate(shape, DType::kFloat8E4M3).tensor),
        scale(call.allocate(given ? Dims{0} : scale_shape(shape, static_cast<Scheme>(scheme)),
                            scale_dtype(static_cast<Scheme>(scheme)))
                  .tensor),
        view(call.view("", data, given.value_or(scale), scheme)) {
    if (given.has_value() != (view.scheme == Scheme::kStatic)) {
      throw Error("quantize: a scale is given for the static scheme, and for no other");
    }
  }

  TorchTensor data;
  TorchTensor scale;
  QuantizedView view;
};

}  // namespace samebits::binding
