#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "arith/formulas.h"
#include "core/fail.h"
#include "core/operands.h"
#include "samebits/activation.h"
#include "samebits/indices.h"
#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits {

// Checks an operation's arguments. Each failure names the operation, the argument and the values.
class Checks {
 public:
  // Every tensor of the operation has to be on `device`.
  Checks(std::string_view op, Device device) : op_(op), device_(device) {}

  std::string_view op() const { return op_; }
  Device device() const { return device_; }

  // A well-formed view on the device. Check this of a view before anything else.
  void input(std::string_view name, const ConstView& view) const;
  // That, with this shape and with a place of its own for each element.
  void output(std::string_view name, const ConstView& view, const Dims& shape) const;

  void shape(std::string_view name, const ConstView& view, const Dims& expected) const;
  void has_dimensions(std::string_view name, const ConstView& view) const;
  void contiguous(std::string_view name, const ConstView& view) const;
  void dtype(std::string_view name, const ConstView& view, DType expected) const;
  // bf16, fp16 or fp32.
  void floating(std::string_view name, const ConstView& view) const;
  // Well-formed data of e4m3, and the scales that its scheme calls for. `owner` is a prefix for
  // their names, such as "weight's ".
  void quantized(std::string_view owner, const ConstQuantizedView& view) const;
  // A well-formed vector or matrix of this shape on the device.
  Indices indices(std::string_view name, const IndexView& view, const Dims& shape) const;
  // Room for a result for each of `count` things, such as "rows".
  template <class T>
  T* results(std::string_view name, std::span<T> span, std::int64_t count,
             std::string_view things) const {
    if (std::ssize(span) != count) {
      fail(op_, "{} has {} elements; expected one for each of {} {}", name, span.size(), count,
           things);
    }
    return span.data();
  }
  // [rows] in fp32.
  RowNumbers numbers(std::string_view name, const ConstView& view, std::int64_t rows) const;
  // That, or one number, from 0 to `greatest`. A GPU's rows are not read.
  RowNumbers setting(std::string_view name, const std::variant<double, ConstView>& given,
                     std::int64_t rows, double greatest) const;
  const ActivationInfo& activation(Activation which) const;
  // That, for a call with the gates and what they multiply apart.
  const ActivationInfo& gated_activation(Activation which) const;
  // The N of an x that is [..., 2 * N].
  std::int64_t gated_width(const ConstView& x) const;
  // Returns it in fp32.
  float eps(double value) const;
  arith::Softcap softcap(double cap) const;
  // Refuses an overlap that is certain. Views that interleave are the caller's to keep apart.
  void apart(const ConstView& out, std::string_view name, const ConstView& view) const;
  // For an operation that may write each value where it read it.
  void same_or_apart(const ConstView& out, std::string_view name, const ConstView& view) const;

 private:
  std::string_view op_;
  Device device_;
};

}  // namespace samebits
