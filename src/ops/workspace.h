#pragma once

#include <cstddef>
#include <span>

#include "core/fail.h"
#include "core/integer.h"
#include "ops/checks.h"

namespace samebits {

// Hands out aligned tensors from a caller's memory. With no memory, it only counts their bytes.
class Workspace {
 public:
  explicit Workspace(Device device, std::byte* memory = nullptr)
      : device_(device), memory_(memory) {}

  // For an operation that needs `bytes`, and has these tensors.
  static Workspace checked(const Checks& check, std::span<std::byte> memory, std::int64_t bytes,
                           std::span<const ConstView> tensors) {
    if (std::ssize(memory) < bytes) {
      fail(check.op(), "the workspace has {} bytes; these operands need {}", memory.size(), bytes);
    }
    if (bytes > 0 && !is_aligned(memory.data(), kAlignment)) {
      fail(check.op(), "the workspace's address is not a multiple of {}", kAlignment);
    }
    const ConstView used{memory.data(), DType::kFloat8E4M3, check.device(), {bytes}};
    for (const ConstView& view : tensors) check.apart(view, "the workspace", used);
    return Workspace(check.device(), memory.data());
  }

  std::int64_t used() const { return used_; }

  View take(const Dims& shape, DType dtype) {
    const View view{memory_ == nullptr ? nullptr : memory_ + used_, dtype, device_, shape};
    used_ += round_up(view.bytes(), kAlignment);
    return view;
  }

  View take_aligned_rows(const Dims& shape, DType dtype) {
    Dims padded = shape;
    padded[-1] = round_up(shape[-1], kAlignment / size_of(dtype));
    View view = take(padded, dtype);
    view.shape = shape;
    return view;
  }

 private:
  static constexpr int kAlignment = 16;

  Device device_;
  std::byte* memory_;
  std::int64_t used_ = 0;
};

}  // namespace samebits
