#include "samebits/view.h"

#include <fmt/ranges.h>

#include "core/fail.h"

namespace samebits {

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
    case DType::kFloat32:
      return "fp32";
    case DType::kFloat8E4M3:
      return "e4m3";
    case DType::kFloat8E8M0:
      return "e8m0";
  }
  return "an unknown dtype";
}

std::string to_string(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : formatted("cuda:{}", device.index);
}

std::string to_string(const Dims& dims) { return formatted("[{}]", fmt::join(dims, ", ")); }

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ == kCapacity) fail("shape", "a tensor can have at most {} dimensions", kCapacity);
  values_[size_++] = value;
}

void Dims::refuse(int dim) const { fail("shape", "{} has no dimension {}", to_string(*this), dim); }

std::int64_t element_count(const Dims& shape) {
  // Small enough that a count of bytes, or a sum of a few, cannot overflow.
  constexpr std::int64_t kLimit = std::int64_t{1} << 56;
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) fail("shape", "{} has a negative size", to_string(shape));
    empty |= size == 0;
    if (size > 0 && (__builtin_mul_overflow(count, size, &count) || count > kLimit)) {
      fail("shape", "{} has more elements than any memory holds", to_string(shape));
    }
  }
  return empty ? 0 : count;
}

Dims contiguous_strides(const Dims& shape) {
  element_count(shape);
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

}  // namespace samebits
