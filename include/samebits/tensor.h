#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "samebits/view.h"

namespace samebits {

/// A contiguous tensor that owns its memory, for programs that have no allocator of their own.
class SAMEBITS_API Tensor {
 public:
  /// Leaves the values unset. Throws if the device has no room.
  Tensor(const Dims& shape, DType dtype, Device device = Device::cpu());

  /// A contiguous `view` of memory that `owner` keeps alive.
  Tensor(const View& view, std::shared_ptr<void> owner) : memory_(std::move(owner)), view_(view) {}

  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;

  /// A copy of the contiguous `source` on `device`.
  static Tensor copy_of(const ConstView& source, Device device, Stream stream = {});

  View view() { return view_; }
  ConstView view() const { return view_; }
  /// Its memory, for use as a workspace.
  std::span<std::byte> bytes() {
    return {static_cast<std::byte*>(view_.data), static_cast<std::size_t>(view_.bytes())};
  }
  operator View() { return view_; }
  operator ConstView() const { return view_; }

 private:
  std::shared_ptr<void> memory_;
  View view_;
};

/// Copies between contiguous views of one shape and dtype, on any devices, after the work that is
/// on `stream`. Returns when the copy is finished.
SAMEBITS_API void copy(const View& to, const ConstView& from, Stream stream);

}  // namespace samebits
