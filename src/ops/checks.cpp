#include "ops/checks.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "arith/formats.h"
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

RowNumbers Checks::numbers(std::string_view name, const ConstView& view, std::int64_t rows) const {
  input(name, view);
  shape(name, view, {rows});
  dtype(name, view, DType::kFloat32);
  return {.of_rows = static_cast<const float*>(view.data), .stride = view.strides[0]};
}

RowNumbers Checks::setting(std::string_view name, const std::variant<double, ConstView>& given,
                           std::int64_t rows, double greatest) const {
  const auto check_range = [&](double value, std::optional<std::int64_t> row) {
    if (value >= 0 && value <= greatest) return;
    fail(op_, "{}={:g}{}; expected {}", name, value, row ? formatted(" in row {}", *row) : "",
         greatest < arith::kLargest<float> ? formatted("a number from 0 to {:g}", greatest)
                                           : "a finite number of at least 0");
  };
  if (const auto* number = std::get_if<double>(&given)) {
    check_range(*number, std::nullopt);
    return {.of_all = to_fp32(*number)};
  }
  const RowNumbers result = numbers(name, std::get<ConstView>(given), rows);
  for (std::int64_t row = 0; device_ == Device::cpu() && row < rows; ++row) {
    check_range(result.at(row), row);
  }
  return result;
}

const ActivationInfo& Checks::activation(Activation which) const {
  const auto index = static_cast<std::size_t>(which);
  if (index >= kActivations.size()) {
    fail(op_, "activation is {}; expected one of the {} in kActivations", index,
         kActivations.size());
  }
  return kActivations[index];
}

std::int64_t Checks::gated_width(const ConstView& x) const {
  if (x.shape[-1] % 2 != 0) {
    fail(op_, "x has shape {}; expected [..., 2 * N], the gates and then what they multiply",
         to_string(x.shape));
  }
  return x.shape[-1] / 2;
}

const ActivationInfo& Checks::gated_activation(Activation which) const {
  const ActivationInfo& info = activation(which);
  if (!info.is_gated) fail(op_, "{} has no gate; call it without up", info.name);
  return info;
}

arith::Softcap Checks::softcap(double cap) const {
  const FloatEnvironment environment;
  const float rounded = to_fp32(cap);
  if (!std::isnormal(rounded) || rounded < 0.0F) {
    fail(op_, "cap={}; it must be above 0, and finite in fp32", cap);
  }
  return arith::Softcap(rounded);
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

void Checks::same_or_apart(const ConstView& out, std::string_view name,
                           const ConstView& view) const {
  if (out.data != view.data || out.strides != view.strides || out.dtype != view.dtype) {
    apart(out, name, view);
  }
}

}  // namespace samebits
