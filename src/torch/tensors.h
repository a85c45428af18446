// PyTorch's tensors as the library's views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string_view>

#include "samebits/view.h"

namespace samebits::binding {

using torch::headeronly::ScalarType;
using TorchTensor = torch::stable::Tensor;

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

  struct Result {
    TorchTensor tensor;
    View view;
  };
  // Contiguous, from PyTorch's allocator.
  Result allocate(const Dims& shape, DType dtype) const;

 private:
  std::string_view op_;
  Device device_;
  Stream stream_;
};

}  // namespace samebits::binding
