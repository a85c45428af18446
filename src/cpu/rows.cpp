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
  float tree() {
    float spare[kSpan / 2];
    float* from = values;
    float* to = spare;
    for (int length = count; length > 1; length = (length + 1) / 2) {
      add_neighbours(to, from, length);
      std::swap(from, to);
    }
    return from[0];
  }

 private:
  static void add_neighbours(float* HWY_RESTRICT to, const float* HWY_RESTRICT from, int length) {
    for (std::int64_t i = 0; i < length / 2; ++i) to[i] = from[2 * i] + from[2 * i + 1];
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
    sum = tree.push(span.tree(), arith::Plus{});
  }
  return sum;
}

// A producer makes any span of its row's values, already rounded to the type that they would have
// if they were stored.
template <class T>
class Identity {
 public:
  Identity(const RowProblem& problem, const Offsets& offsets)
      : x_(problem.x), offset_(offsets.of[RowProblem::kX]) {}

  void fill(Span& span) const { span.load<T>(x_, offset_); }

 private:
  const RowOperand<const void>& x_;
  std::int64_t offset_;
};

template <class T>
class RmsNorm {
 public:
  RmsNorm(const RowProblem& problem, const Offsets& offsets) : p_(problem), x_(problem, offsets) {
    const float squares = row_tree(p_.width, [&](Span& span) HWY_ATTR {
      x_.fill(span);
      for (float& value : span) value *= value;
    });
    inverse_ = arith::inverse_rms(squares, p_.width, p_.eps);
  }

  void fill(Span& span) const {
    x_.fill(span);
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
  Identity<T> x_;
  float inverse_;
};

template <class Producer>
void store(const RowProblem& p, const Offsets& offsets, const Producer& producer) {
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span);
    with_float(p.out.dtype,
               [&]<class T>(T) { span.store<T>(p.out, offsets.of[RowProblem::kOut]); });
  }
}

template <class Producer>
void quantize_token(const RowProblem& p, const Offsets& offsets, const Producer& producer) {
  std::uint32_t amax = 0;
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span);
    for (const float value : span) amax = greater(amax, arith::magnitude_bits(value));
  }
  const float scale = p.scale[offsets.of[RowProblem::kScale]] = arith::fp8_scale(amax);
  const float multiplier = arith::fp8_multiplier(scale);
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span);
    for (float& value : span) value *= multiplier;
    span.store<arith::E4M3>(p.out, offsets.of[RowProblem::kOut]);
  }
}

template <class Producer>
void drain(const RowProblem& p, const Offsets& offsets) {
  const Producer producer(p, offsets);
  switch (p.sink) {
    case RowProblem::Sink::kStore:
      return store(p, offsets, producer);
    case RowProblem::Sink::kQuantizeToken:
      return quantize_token(p, offsets, producer);
  }
}

template <class T>
void run_row(const RowProblem& p, const Offsets& offsets) {
  switch (p.producer) {
    case RowProblem::Producer::kIdentity:
      return drain<Identity<T>>(p, offsets);
    case RowProblem::Producer::kRmsNorm:
      return drain<RmsNorm<T>>(p, offsets);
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
