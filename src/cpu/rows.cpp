// Row operations on the CPU. A row passes through a small fp32 buffer a span at a time. The loops
// are plain ones over src/arith, which the compiler vectorizes for each of Highway's targets.
#include "cpu/targets.h"

#include <algorithm>

#include "arith/formulas.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

// A power of two, so that each span is a subtree of its row's tree.
constexpr int kSpan = 2048;

using Offsets = IndexSpace<RowProblem::kOperands>::Offsets;

// Up to kSpan values of a row, from column `first` on.
struct Span {
  std::int64_t first;
  int count;
  alignas(64) float values[kSpan];

  Span(std::int64_t first, std::int64_t width)
      : first(first), count(static_cast<int>(std::min<std::int64_t>(kSpan, width - first))) {}

  float* begin() { return values; }
  float* end() { return values + count; }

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

// A producer makes any span of its row's values, already rounded to the type that they would have
// if they were stored. A sink makes several passes, and says which is the last.
enum class Pass : std::uint8_t { kEarlier, kLast };

template <class T>
class Identity {
 public:
  using Value = T;

  Identity(const RowProblem& problem, const Offsets& offsets)
      : x_(problem.x), offset_(offsets.of[RowProblem::kX]) {}

  void fill(Span& span, Pass) const { span.load<T>(x_, offset_); }

 private:
  const RowOperand<const void>& x_;
  std::int64_t offset_;
};

// x + residual. It is stored only in the last pass, since it may overwrite either of them.
template <class T>
class Added {
 public:
  using Value = T;

  Added(const RowProblem& problem, const Offsets& offsets) : p_(problem), offsets_(offsets) {}

  void fill(Span& span, Pass pass) const {
    Span residual(span.first, p_.width);
    span.load<T>(p_.x, offsets_.of[RowProblem::kX]);
    residual.load<T>(p_.residual, offsets_.of[RowProblem::kResidual]);
    for (int i = 0; i < span.count; ++i) {
      span.values[i] = arith::round_to<T>(span.values[i] + residual.values[i]);
    }
    if (pass == Pass::kLast) span.store<T>(p_.total, offsets_.of[RowProblem::kTotal]);
  }

 private:
  const RowProblem& p_;
  const Offsets& offsets_;
};

template <class Source>
class RmsNorm {
 public:
  RmsNorm(const RowProblem& problem, const Offsets& offsets) : p_(problem), x_(problem, offsets) {
    const float squares = row_tree(p_.width, [&](Span& span) HWY_ATTR {
      x_.fill(span, Pass::kEarlier);
      for (float& value : span) value *= value;
    });
    inverse_ = arith::inverse_rms(squares, p_.width, p_.eps);
  }

  void fill(Span& span, Pass pass) const {
    using T = typename Source::Value;
    x_.fill(span, pass);
    Span weight(span.first, p_.width);
    if (p_.weight.data != nullptr) {
      with_float(p_.weight.dtype, [&]<class W>(W) { weight.load<W>(p_.weight, 0); });
    } else {
      std::ranges::fill(weight, 1.0F);
    }
    for (int i = 0; i < span.count; ++i) {
      span.values[i] =
          arith::round_to<T>(arith::normalize<T>(span.values[i], inverse_, weight.values[i]));
    }
  }

 private:
  const RowProblem& p_;
  Source x_;
  float inverse_;
};

// Its values are rounded only when they are stored, which may be in fp32.
template <class T, class Formula>
class Exponential {
 public:
  Exponential(const RowProblem& problem, const Offsets& offsets) : x_(problem, offsets) {
    float largest = -INFINITY;
    for (std::int64_t first = 0; first < problem.width; first += kSpan) {
      Span span(first, problem.width);
      x_.fill(span, Pass::kEarlier);
      largest = arith::Larger{}(largest, span.tree(arith::Larger{}));
    }
    const float terms = row_tree(problem.width, [&](Span& span) HWY_ATTR {
      x_.fill(span, Pass::kEarlier);
      const float shift = largest;
      for (float& value : span) value = arith::softmax_term(value, shift);
    });
    formula_ = Formula(largest, terms);
  }

  void fill(Span& span, Pass pass) const {
    x_.fill(span, pass);
    const Formula formula = formula_;
    for (float& value : span) value = formula(value);
  }

 private:
  Identity<T> x_;
  Formula formula_;
};

template <class Producer>
void store(const RowProblem& p, const Offsets& offsets, const Producer& producer) {
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span, Pass::kLast);
    with_float(p.out.dtype,
               [&]<class T>(T) { span.store<T>(p.out, offsets.of[RowProblem::kOut]); });
  }
}

template <class Producer>
void quantize_token(const RowProblem& p, const Offsets& offsets, const Producer& producer) {
  std::uint32_t amax = 0;
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span, Pass::kEarlier);
    for (const float value : span) amax = greater(amax, arith::magnitude_bits(value));
  }
  const float scale = arith::fp8_scale(amax);
  static_cast<float*>(p.per_row.data)[offsets.of[RowProblem::kPerRow]] = scale;
  const float multiplier = arith::fp8_multiplier(scale);
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span, Pass::kLast);
    for (float& value : span) value *= multiplier;
    span.store<arith::E4M3>(p.out, offsets.of[RowProblem::kOut]);
  }
}

template <class Producer>
void mean(const RowProblem& p, const Offsets& offsets, const Producer& producer) {
  const float tree = row_tree(p.width, [&](Span& span) { producer.fill(span, Pass::kLast); });
  store_float(p.per_row.data, p.per_row.dtype, offsets.of[RowProblem::kPerRow],
              arith::row_mean(tree, p.count));
}

template <class T>
void run_row(const RowProblem& p, const Offsets& offsets) {
  switch (p.producer) {
    case RowProblem::Producer::kIdentity:
      if (p.sink == RowProblem::Sink::kMean) return mean(p, offsets, Identity<T>(p, offsets));
      return quantize_token(p, offsets, Identity<T>(p, offsets));
    case RowProblem::Producer::kRmsNorm:
      return store(p, offsets, RmsNorm<Identity<T>>(p, offsets));
    case RowProblem::Producer::kAddRmsNorm:
      return store(p, offsets, RmsNorm<Added<T>>(p, offsets));
    case RowProblem::Producer::kSoftmax:
      return store(p, offsets, Exponential<T, arith::Softmax>(p, offsets));
    case RowProblem::Producer::kLogSoftmax:
      return store(p, offsets, Exponential<T, arith::LogSoftmax>(p, offsets));
  }
}

}  // namespace

void run_rows(const RowProblem& problem) {
  constexpr std::int64_t kValuesPerTask = 1 << 16;
  const std::int64_t rows_per_task = ceil_div(kValuesPerTask, problem.width + 1);
  parallel_for(ceil_div(problem.rows.count, rows_per_task), [&](std::int64_t task) {
    const std::int64_t end = std::min(problem.rows.count, (task + 1) * rows_per_task);
    for (std::int64_t row = task * rows_per_task; row < end; ++row) {
      with_float(problem.x.dtype,
                 [&]<class T>(T) { run_row<T>(problem, problem.rows.offsets(row)); });
    }
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_rows);

void rows(const RowProblem& problem) { HWY_DYNAMIC_DISPATCH(run_rows)(problem); }

}  // namespace samebits::cpu
#endif
