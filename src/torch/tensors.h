// PyTorch's tensors as the library's views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string_view>

#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits::binding {

using torch::headeronly::ScalarType;
using TorchTensor = torch::stable::Tensor;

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
  DType dtype(std::string_view name, ScalarType type) const;
  DType dtype(std::string_view name, std::optional<ScalarType> type, DType otherwise) const {
    return type ? dtype(name, *type) : otherwise;
  }

  // `scheme` is a Scheme's value. `owner` is a prefix for the tensors' names.
  QuantizedView view(std::string_view owner, const TorchTensor& data, const TorchTensor& scale,
                     std::int64_t scheme) const;

  struct Result {
    TorchTensor tensor;
    View view;
  };
  // Contiguous, from PyTorch's allocator.
  Result allocate(const Dims& shape, DType dtype) const;

 private:
  View view(std::string_view name, const TorchTensor& tensor, DType dtype) const;

  std::string_view op_;
  Device device_;
  Stream stream_;
};

}  // namespace samebits::binding
