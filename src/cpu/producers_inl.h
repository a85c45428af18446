// What makes a row's values, a span at a time. The loops are plain ones over src/arith, which the
// compiler vectorizes. Included once for each target.

#if defined(SAMEBITS_CPU_PRODUCERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_PRODUCERS_INL_H
#undef SAMEBITS_CPU_PRODUCERS_INL_H
#else
#define SAMEBITS_CPU_PRODUCERS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>

#include "arith/activations.h"
#include "arith/formulas.h"
#include "arith/quantization.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/integer.h"
#include "core/row_problem.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

// A power of two, so that each span is a subtree of its row's tree.
inline constexpr int kSpan = 2048;

using Offsets = RowProblem::Offsets;

// Up to kSpan values of a row, from column `first` on.
struct Span {
  std::int64_t first;
  int count;
  alignas(64) float values[kSpan];

  Span(std::int64_t first, std::int64_t width)
      : first(first), count(static_cast<int>(std::min<std::int64_t>(kSpan, width - first))) {}

  float* begin() { return values; }
  float* end() { return values + count; }

  // Calls visit(group, its values) for each of the scheme's groups that the span has a part of.
  template <class Visit>
  void for_each_group(Scheme scheme, Visit visit) {
    const int length = has_groups(scheme) ? 1 << group_shift(scheme) : kSpan;
    for (int i = 0; i < count; i += length) {
      visit((first + i) >> group_shift(scheme), std::span(values + i, std::min(length, count - i)));
    }
  }

  template <class T>
  void load(const RowOperand<const void>& operand, std::int64_t offset) {
    const T* from = static_cast<const T*>(operand.data) + offset + first * operand.stride;
    if (operand.stride == 1) {
      for (int i = 0; i < count; ++i) values[i] = arith::widen(from[i]);
    } else {
      for (int i = 0; i < count; ++i) values[i] = arith::widen(from[i * operand.stride]);
    }
  }

  template <class T>
  void store(const RowOperand<void>& operand, std::int64_t offset) const {
    const std::int64_t stride = operand.stride;
    T* HWY_RESTRICT to = static_cast<T*>(operand.data) + offset + first * stride;
    const int length = count;
    if (stride == 1) {
      for (int i = 0; i < length; ++i) to[i] = arith::narrow<T>(values[i]);
    } else {
      for (int i = 0; i < length; ++i) to[i * stride] = arith::narrow<T>(values[i]);
    }
  }

  // Spoils the values.
  template <class Join>
  float tree(Join join) {
    float spare[kSpan / 2];
    float* from = values;
    float* to = spare;
    for (int length = count; length > 1; length = (length + 1) / 2) {
      join_neighbours(to, from, length, join);
      std::swap(from, to);
    }
    return from[0];
  }

 private:
  template <class Join>
  static void join_neighbours(float* HWY_RESTRICT to, const float* HWY_RESTRICT from, int length,
                              Join join) {
    for (std::int64_t i = 0; i < length / 2; ++i) to[i] = join(from[2 * i], from[2 * i + 1]);
    if (length % 2 != 0) to[length / 2] = from[length - 1];
  }
};

// The tree over a row whose spans `fill` makes.
template <class Fill>
float row_tree(std::int64_t width, Fill fill) {
  arith::TreeSum<float, 48> tree(ceil_div(width, kSpan));
  float sum = 0.0F;
  for (std::int64_t first = 0; first < width; first += kSpan) {
    Span span(first, width);
    fill(span);
    sum = tree.push(span.tree(arith::Plus{}), arith::Plus{});
  }
  return sum;
}

// A sink makes several passes over a row, and says which is the last.
enum class Pass : std::uint8_t { kEarlier, kLast };

// Makes any span of one row's values, already rounded to the type that they would have if they were
// stored.
class Producer {
 public:
  Producer(const RowProblem& problem, const Offsets& offsets) : p_(problem), offsets_(offsets) {}
  virtual void fill(Span& span, Pass pass) const = 0;

 protected:
  ~Producer() = default;

  template <class T>
  void load_x(Span& span) const {
    span.load<T>(p_.x, offsets_.of[RowProblem::kX]);
  }

  // A norm's weight or bias.
  static void load_parameter(Span& span, const RowOperand<const void>& parameter, float if_absent) {
    if (parameter.data == nullptr) return std::fill(span.begin(), span.end(), if_absent);
    with_float(parameter.dtype, [&]<class W>(W) HWY_ATTR { span.load<W>(parameter, 0); });
  }

  // formula(x, the second operand), rounded to T.
  template <class T, class Formula>
  void combine(Span& span, Formula formula) const {
    Span second(span.first, p_.width);
    load_x<T>(span);
    second.load<T>(p_.second, offsets_.of[RowProblem::kSecond]);
    for (int i = 0; i < span.count; ++i) {
      span.values[i] = arith::round_to<T>(formula(span.values[i], second.values[i]));
    }
  }

  const RowProblem& p_;
  const Offsets& offsets_;
};

template <class T>
struct Identity final : Producer {
  using Producer::Producer;

  void fill(Span& span, Pass) const override { load_x<T>(span); }
};

template <class T, Activation kWhich>
struct Activated final : Producer {
  using Producer::Producer;

  void fill(Span& span, Pass) const override {
    if constexpr (arith::kIsGated<kWhich>) {
      combine<T>(span,
                 [](float gate, float up) HWY_ATTR { return arith::gated<kWhich, T>(gate, up); });
    } else {
      load_x<T>(span);
      for (float& value : span) value = arith::round_to<T>(arith::activate<kWhich>(value));
    }
  }
};

template <class T>
struct Capped final : Producer {
  using Producer::Producer;

  void fill(Span& span, Pass) const override {
    load_x<T>(span);
    const arith::Softcap softcap = p_.softcap;
    for (float& value : span) value = arith::round_to<T>(softcap(value));
  }
};

// x + residual. It is stored only in the last pass, since it may overwrite either of them.
template <class T>
struct Added final : Producer {
  using Producer::Producer;

  void fill(Span& span, Pass pass) const override {
    combine<T>(span, arith::Plus{});
    if (pass == Pass::kLast && p_.total.data != nullptr) {
      span.store<T>(p_.total, offsets_.of[RowProblem::kTotal]);
    }
  }
};

template <class T>
struct Dequantized final : Producer {
  using Producer::Producer;

  void fill(Span& span, Pass) const override {
    load_x<arith::E4M3>(span);
    span.for_each_group(p_.scheme, [&](std::int64_t group, std::span<float> values) HWY_ATTR {
      with_scale(p_.scheme, [&]<class Scale>(Scale) HWY_ATTR {
        const auto scale = p_.scale<Scale>(offsets_, group);
        for (float& value : values) value = arith::round_to<T>(arith::dequantize<T>(value, scale));
      });
    });
  }
};

template <class T>
class RmsNorm final : public Producer {
 public:
  RmsNorm(const RowProblem& problem, const Offsets& offsets, const Producer& source)
      : Producer(problem, offsets), source_(source) {
    const float squares = row_tree(p_.width, [&](Span& span) HWY_ATTR {
      source_.fill(span, Pass::kEarlier);
      for (float& value : span) value *= value;
    });
    inverse_ = arith::inverse_rms(squares, p_.width, p_.eps);
  }

  void fill(Span& span, Pass pass) const override {
    source_.fill(span, pass);
    Span weight(span.first, p_.width);
    load_parameter(weight, p_.weight, 1.0F);
    const float inverse = inverse_;
    for (int i = 0; i < span.count; ++i) {
      span.values[i] =
          arith::round_to<T>(arith::normalize<T>(span.values[i], inverse, weight.values[i]));
    }
  }

 private:
  const Producer& source_;
  float inverse_;
};

template <class T>
class AffineNorm final : public Producer {
 public:
  AffineNorm(const RowProblem& problem, const Offsets& offsets, const Producer& source)
      : Producer(problem, offsets), source_(source) {
    const auto values = [&](Span& span) { source_.fill(span, Pass::kEarlier); };
    const float mean = p_.centers ? arith::row_mean(row_tree(p_.width, values), p_.width) : 0.0F;
    const float squares = row_tree(p_.width, [&, mean](Span& span) HWY_ATTR {
      values(span);
      for (float& value : span) value = (value - mean) * (value - mean);
    });
    moments_ = {mean, arith::inverse_rms(squares, p_.width, p_.eps)};
  }

  void fill(Span& span, Pass pass) const override {
    source_.fill(span, pass);
    Span weight(span.first, p_.width);
    Span bias(span.first, p_.width);
    load_parameter(weight, p_.weight, 0.0F);
    load_parameter(bias, p_.bias, 0.0F);
    const arith::Moments moments = moments_;
    const float offset = p_.weight_offset;
    for (int i = 0; i < span.count; ++i) {
      span.values[i] = arith::round_to<T>(arith::normalize_affine(
          span.values[i], moments, weight.values[i] + offset, bias.values[i]));
    }
  }

 private:
  const Producer& source_;
  arith::Moments moments_;
};

// Its values are rounded only when they are stored, which may be in fp32.
template <class Formula>
class Exponential final : public Producer {
 public:
  Exponential(const RowProblem& problem, const Offsets& offsets, const Producer& source)
      : Producer(problem, offsets), source_(source) {
    float largest = -INFINITY;
    for (std::int64_t first = 0; first < problem.width; first += kSpan) {
      Span span(first, problem.width);
      source_.fill(span, Pass::kEarlier);
      largest = arith::Larger{}(largest, span.tree(arith::Larger{}));
    }
    const float terms = row_tree(problem.width, [&](Span& span) HWY_ATTR {
      source_.fill(span, Pass::kEarlier);
      const float shift = largest;
      for (float& value : span) value = arith::softmax_term(value, shift);
    });
    formula_ = Formula(largest, terms);
  }

  void fill(Span& span, Pass pass) const override {
    source_.fill(span, pass);
    const Formula formula = formula_;
    for (float& value : span) value = formula(value);
  }

 private:
  const Producer& source_;
  Formula formula_;
};

using Drain = std::function<void(const Producer&, const Offsets&)>;

// Hands the producer of a row to `drain`.
inline void produce(const RowProblem& p, std::int64_t row, const Drain& drain) {
  const Offsets at = p.offsets(row);
  with_float(p.value_dtype(), [&]<class T>(T) {
    const Identity<T> x(p, at);
    switch (p.producer) {
      case RowProblem::Producer::kIdentity:
        return drain(x, at);
      case RowProblem::Producer::kActivation:
        return arith::with_activation(
            p.activation, [&]<Activation kWhich>() { drain(Activated<T, kWhich>(p, at), at); });
      case RowProblem::Producer::kSoftcap:
        return drain(Capped<T>(p, at), at);
      case RowProblem::Producer::kAdd:
        return drain(Added<T>(p, at), at);
      case RowProblem::Producer::kRmsNorm:
        return drain(RmsNorm<T>(p, at, x), at);
      case RowProblem::Producer::kAddRmsNorm:
        return drain(RmsNorm<T>(p, at, Added<T>(p, at)), at);
      case RowProblem::Producer::kAffineNorm:
        if (p.second.data == nullptr) return drain(AffineNorm<T>(p, at, x), at);
        return drain(AffineNorm<T>(p, at, Added<T>(p, at)), at);
      case RowProblem::Producer::kSoftmax:
        return drain(Exponential<arith::Softmax>(p, at, x), at);
      case RowProblem::Producer::kLogSoftmax:
        return drain(Exponential<arith::LogSoftmax>(p, at, x), at);
      case RowProblem::Producer::kDequantize:
        return drain(Dequantized<T>(p, at), at);
    }
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
