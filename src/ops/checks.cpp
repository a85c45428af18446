#include "ops/checks.h"

#include <cmath>
#include <cstdint>
#include <string>

#include "core/fail.h"
#include "core/float_environment.h"
#include "core/integer.h"
#include "core/scales.h"

namespace samebits {

void Checks::input(std::string_view name, const ConstView& view) const {
  if (view.device != device_) {
    fail(op_, "{} is on {}, but the operation runs on {}", name, to_string(view.device),
         to_string(device_));
  }
  if (view.strides.size() != view.rank() ||
      std::ranges::any_of(view.strides, [](std::int64_t stride) { return stride < 0; })) {
    fail(op_, "{} has shape {} and strides {}; it needs a stride of 0 or more for each dimension",
         name, to_string(view.shape), to_string(view.strides));
  }
  if (view.count() == 0) return;
  if (view.data == nullptr) fail(op_, "{} has shape {} but no data", name, to_string(view.shape));
  if (!is_aligned(view.data, size_of(view.dtype))) {
    fail(op_, "{} is {}, but its address is not a multiple of {}", name, to_string(view.dtype),
         size_of(view.dtype));
  }
}

void Checks::output(std::string_view name, const ConstView& view, const Dims& shape) const {
  input(name, view);
  this->shape(name, view, shape);
  for (int dim = 0; dim < view.rank(); ++dim) {
    if (view.strides[dim] == 0 && view.shape[dim] > 1 && view.count() > 0) {
      fail(op_, "{} has strides {}, so several of its elements share one address", name,
           to_string(view.strides));
    }
  }
}

void Checks::shape(std::string_view name, const ConstView& view, const Dims& expected) const {
  if (view.shape != expected) {
    fail(op_, "{} has shape {}; expected {}", name, to_string(view.shape), to_string(expected));
  }
}

void Checks::has_dimensions(std::string_view name, const ConstView& view) const {
  if (view.rank() == 0) fail(op_, "{} is a scalar; it needs at least one dimension", name);
}

void Checks::contiguous(std::string_view name, const ConstView& view) const {
  if (!view.is_contiguous()) {
    fail(op_, "{} has shape {} and strides {}; it must be contiguous", name, to_string(view.shape),
         to_string(view.strides));
  }
}

void Checks::dtype(std::string_view name, const ConstView& view, DType expected) const {
  if (view.dtype != expected) {
    fail(op_, "{} is {}; expected {}", name, to_string(view.dtype), to_string(expected));
  }
}

void Checks::floating(std::string_view name, const ConstView& view) const {
  if (view.dtype != DType::kBFloat16 && view.dtype != DType::kFloat16 &&
      view.dtype != DType::kFloat32) {
    fail(op_, "{} is {}; expected bf16, fp16 or fp32", name, to_string(view.dtype));
  }
}

void Checks::quantized(std::string_view owner, const ConstQuantizedView& view) const {
  const std::string data = std::string(owner) + "data";
  const std::string scale = std::string(owner) + "scale";
  input(data, view.data);
  has_dimensions(data, view.data);
  dtype(data, view.data, DType::kFloat8E4M3);
  input(scale, view.scale);
  dtype(scale, view.scale, scale_dtype(view.scheme));
  const Dims expected = scale_shape(view.data.shape, view.scheme);
  if (has_one_scale(view.scheme) ? view.scale.count() != 1 : view.scale.shape != expected) {
    fail(op_, "{} has shape {}; expected {} for \"{}\" and data of {}", scale,
         to_string(view.scale.shape),
         has_one_scale(view.scheme) ? "one element" : to_string(expected), to_string(view.scheme),
         to_string(view.data.shape));
  }
}

Indices Checks::indices(std::string_view name, const IndexView& view, const Dims& shape) const {
  const bool is_wide = std::holds_alternative<const std::int64_t*>(view.data);
  const void* data = std::visit([](const void* pointer) { return pointer; }, view.data);
  const ConstView words{data, DType::kFloat32, view.device, view.shape, view.strides};
  input(name, words);
  this->shape(name, words, shape);
  return {data, view.strides[0], shape.size() > 1 ? view.strides[1] : 0, is_wide};
}

float Checks::eps(double value) const {
  const float rounded = to_fp32(value);
  if (!std::isfinite(rounded) || value < 0) {
    fail(op_, "eps={}; it must be at least 0, and finite in fp32", value);
  }
  return rounded;
}

void Checks::apart(const ConstView& out, std::string_view name, const ConstView& view) const {
  if (out.count() == 0 || view.count() == 0) return;
  const auto starts_inside = [](const ConstView& inner, const ConstView& outer) {
    const std::uintptr_t distance =
        reinterpret_cast<std::uintptr_t>(inner.data) - reinterpret_cast<std::uintptr_t>(outer.data);
    return distance == 0 ||
           (distance < static_cast<std::uintptr_t>(outer.bytes()) && outer.is_contiguous());
  };
  if (starts_inside(out, view) || starts_inside(view, out)) {
    fail(op_, "an output overlaps {}; give it memory of its own", name);
  }
}

}  // namespace samebits
