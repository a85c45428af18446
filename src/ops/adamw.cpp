#include "samebits/adamw.h"

#include <cmath>
#include <vector>

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/checks.h"

namespace samebits {
namespace {

// By squaring, since std::pow differs between libraries.
double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) result *= base;
  }
  return result;
}

arith::AdamW checked_settings(const Checks& check, const AdamWOptions& o, bool keeps_largest) {
  if (o.step < 1) fail(check.op(), "step={}; steps are counted from 1", o.step);
  for (const auto& [name, beta] : {std::pair{"beta1", o.beta1}, {"beta2", o.beta2}}) {
    if (beta >= 0 && beta < 1) continue;
    fail(check.op(), "{}={}; expected at least 0, and less than 1", name, beta);
  }
  check.setting("learning_rate", o.learning_rate, 0, arith::kLargest<float>);
  check.setting("weight_decay", o.weight_decay, 0, arith::kLargest<float>);
  const FloatEnvironment environment;
  return {.sign = o.maximize ? -1.0F : 1.0F,
          .decay = to_fp32(1 - o.learning_rate * o.weight_decay),
          .new_mean = to_fp32(1 - o.beta1),
          .old_square = to_fp32(o.beta2),
          .new_square = to_fp32(1 - o.beta2),
          .unbias = to_fp32(1 / std::sqrt(1 - power(o.beta2, o.step))),
          .step_size = to_fp32(o.learning_rate / (1 - power(o.beta1, o.step))),
          .eps = check.eps(o.eps),
          .keeps_largest = keeps_largest};
}

}  // namespace

void adamw(const View& weight, const ConstView& gradient, const AdamWState& state, Stream stream,
           const AdamWOptions& options) {
  const Checks check("adamw", weight.device);
  std::vector<ConstView> seen;
  const auto take = [&](std::string_view name, const ConstView& view, DType dtype) {
    check.output(name, view, weight.shape);
    check.dtype(name, view, dtype);
    check.contiguous(name, view);
    for (const ConstView& other : seen) check.apart(other, name, view);
    seen.push_back(view);
  };
  const auto take_state = [&](std::string_view name, const std::optional<View>& view) -> float* {
    if (!view) return nullptr;
    take(name, *view, DType::kFloat32);
    return static_cast<float*>(view->data);
  };
  check.floating("weight", weight);
  take("weight", weight, weight.dtype);
  take("gradient", gradient, weight.dtype);
  if (state.master.has_value() == (weight.dtype == DType::kFloat32)) {
    fail(check.op(), "the weight is {}; give a master for one of 16 bits, and for no other",
         to_string(weight.dtype));
  }
  const AdamWStep step{
      .settings = checked_settings(check, options, state.largest_mean_square.has_value()),
      .dtype = weight.dtype,
      .count = weight.count(),
      .weight = weight.data,
      .gradient = gradient.data,
      .mean = take_state("mean", state.mean),
      .mean_square = take_state("mean_square", state.mean_square),
      .master = take_state("master", state.master),
      .largest = take_state("largest_mean_square", state.largest_mean_square)};
  if (step.count > 0) backend_for(check.device()).training_step(step, stream);
}

}  // namespace samebits
