#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "samebits/device.h"
#include "samebits/error.h"

namespace samebits {

enum class DType : std::uint8_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat8E4M3,
  kFloat8E8M0,  ///< For MXFP8's scales only: a byte b is 2^(b - 127), and 255 is NaN.
};

constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 ? 4 : 1;
}

/// "bf16", "fp16", "fp32", "e4m3" or "e8m0".
SAMEBITS_API std::string_view to_string(DType dtype);

/// A shape or its strides. A negative index counts from the end.
class SAMEBITS_API Dims {
 public:
  static constexpr int kCapacity = 16;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](int dim) const { return values_[position(dim)]; }
  std::int64_t& operator[](int dim) { return values_[position(dim)]; }
  void push_back(std::int64_t value);

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }

 private:
  int position(int dim) const {
    if (dim < -size_ || dim >= size_) refuse(dim);
    return dim < 0 ? dim + size_ : dim;
  }
  [[noreturn]] void refuse(int dim) const;

  std::array<std::int64_t, kCapacity> values_{};
  int size_ = 0;
};

/// "[2, 3]".
SAMEBITS_API std::string to_string(const Dims& dims);

/// The product of the sizes. Throws if one is negative or the product is beyond any memory.
SAMEBITS_API std::int64_t element_count(const Dims& shape);

/// Row-major strides.
SAMEBITS_API Dims contiguous_strides(const Dims& shape);

/// A tensor in somebody else's memory. Strides count elements.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  Dims shape;
  Dims strides = contiguous_strides(shape);

  /// A View converts to a ConstView.
  template <class Other, class = std::enable_if_t<std::is_const_v<Other>>>
  operator BasicView<Other>() const {
    return {data, dtype, device, shape, strides};
  }

  int rank() const { return shape.size(); }
  std::int64_t count() const { return element_count(shape); }
  std::int64_t bytes() const { return count() * size_of(dtype); }

  bool is_contiguous() const {
    const Dims dense = contiguous_strides(shape);
    for (int dim = 0; dim < rank(); ++dim) {
      if (shape[dim] > 1 && strides[dim] != dense[dim]) return count() == 0;
    }
    return true;
  }

  /// The `length` entries of dimension `dim` from `start` on.
  BasicView narrow(int dim, std::int64_t start, std::int64_t length) const {
    if (start < 0 || length < 0 || start > shape[dim] - length) {
      throw Error("narrow: " + std::to_string(length) + " entries from " + std::to_string(start) +
                  " do not fit dimension " + std::to_string(dim) + " of " + to_string(shape));
    }
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    BasicView part = *this;
    part.shape[dim] = length;
    if (part.count() > 0) {
      part.data = static_cast<Byte*>(data) + start * strides[dim] * size_of(dtype);
    }
    return part;
  }

  BasicView transpose(int first, int second) const {
    BasicView turned = *this;
    std::swap(turned.shape[first], turned.shape[second]);
    std::swap(turned.strides[first], turned.strides[second]);
    return turned;
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace samebits
