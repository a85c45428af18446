// The backward passes of the row operations and of an embedding on the CPU, a span at a time.
#include "cpu/targets.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row_gradients.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/producers_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

HWY_NOINLINE void load(Span& span, const RowOperand<const void>& operand, std::int64_t offset,
                       float if_absent = 0.0F) {
  if (operand.data == nullptr) return std::fill(span.begin(), span.end(), if_absent);
  with_float(operand.dtype, [&]<class T>(T) HWY_ATTR { span.load<T>(operand, offset); });
}

HWY_NOINLINE void store(const Span& span, const RowOperand<void>& operand, std::int64_t offset) {
  with_float(operand.dtype, [&]<class T>(T) HWY_ATTR { span.store<T>(operand, offset); });
}

struct Points {
  Span x;
  Span gradient;
  Span third;
  Span weight;

  Points(const RowGradientProblem& p, const Offsets& offsets, std::int64_t first)
      : x(first, p.row.width),
        gradient(first, p.row.width),
        third(first, p.row.width),
        weight(first, p.row.width) {
    load(x, p.row.x, offsets.of[RowProblem::kX]);
    load(gradient, p.row.second, offsets.of[RowProblem::kSecond]);
    load(third, p.third, offsets.of[RowProblem::kTotal]);
    load(weight, p.row.weight, 0, 1.0F);
  }

  arith::Point operator[](int i) const {
    return {x.values[i], gradient.values[i], third.values[i], weight.values[i], x.first + i};
  }
};

// A Row of arith/row_gradients.h.
class SpanRow {
 public:
  SpanRow(const RowGradientProblem& problem, std::int64_t number)
      : p_(problem), offsets_(problem.row.rows.offsets(number)) {}

  template <class Map>
  float tree(Map map) const {
    return row_tree(p_.row.width, [&](Span& span) HWY_ATTR {
      const Points points(p_, offsets_, span.first);
      for (int i = 0; i < points.x.count; ++i) span.values[i] = map(points[i]);
    });
  }

  template <class Map>
  void write(Map map) const {
    const RowOperand<void>& out = p_.row.out;
    for (std::int64_t first = 0; first < p_.row.width; first += kSpan) {
      Points points(p_, offsets_, first);
      const int count = points.x.count;
      if constexpr (std::is_same_v<decltype(map(points[0])), float>) {
        for (int i = 0; i < count; ++i) points.x.values[i] = map(points[i]);
      } else {
        for (int i = 0; i < count; ++i) {
          const arith::GatedGradients both = map(points[i]);
          points.x.values[i] = both.of_gate;
          points.third.values[i] = both.of_up;
        }
        store(points.third, {p_.of_up, out.dtype, out.stride}, offsets_.of[RowProblem::kOut]);
      }
      store(points.x, out, offsets_.of[RowProblem::kOut]);
    }
  }

 private:
  const RowGradientProblem& p_;
  Offsets offsets_;
};

// Flattened, so that the formula's lambdas are compiled for this instruction set too.
template <class Gradient>
HWY_FLATTEN void solve_row(const RowGradientProblem& problem, std::int64_t number) {
  SpanRow row(problem, number);
  Gradient::solve(problem, row, number, true);
}

// The tree of a part's rows, for a span of the columns.
void sum_weight_terms(const RowGradientProblem& p, std::int64_t part, std::int64_t first) {
  constexpr unsigned kRows = RowGradientProblem::kPartRows;
  const std::int64_t rows = std::min<std::int64_t>(kRows, p.row.rows.count - part * kRows);
  float stack[std::bit_width(kRows)][kSpan];
  Span terms(first, p.row.width);
  Span x(first, p.row.width);
  for (std::int64_t i = 0; i < rows; ++i) {
    const Offsets offsets = p.row.rows.offsets(part * kRows + i);
    load(x, p.row.x, offsets.of[RowProblem::kX]);
    load(terms, p.row.second, offsets.of[RowProblem::kSecond]);
    const arith::Moments moments = p.moments[part * kRows + i];
    for (int j = 0; j < x.count; ++j) {
      terms.values[j] = arith::norm_weight_term(terms.values[j], x.values[j], moments);
    }
    const arith::TreeStep step(i, rows);
    for (int level = step.pending - 1; level >= step.slot; --level) {
      for (int j = 0; j < x.count; ++j) terms.values[j] += stack[level][j];
    }
    std::ranges::copy(terms, stack[step.slot]);
  }
  std::ranges::copy(terms, p.weight_parts + part * p.row.width + first);
}

void sum_run(const EmbeddingGradientProblem& p, std::int64_t start) {
  const std::int64_t end = p.end_of_run(start);
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span total(first, p.width);
    Span row(first, p.width);
    std::ranges::fill(total, 0.0F);
    for (std::int64_t place = start; place < end; ++place) {
      load(row, p.gradient, p.offset(place));
      for (int i = 0; i < row.count; ++i) total.values[i] += row.values[i];
    }
    store(total, p.of_weight, p.sorted_tokens.at(start) * p.width);
  }
}

}  // namespace

void run_row_gradients(const RowGradientProblem& p) {
  constexpr std::int64_t kValuesPerTask = 1 << 15;
  const auto solve =
      with_gradient(p, []<class Gradient>(Gradient) { return &solve_row<Gradient>; });
  const std::int64_t each = ceil_div(kValuesPerTask, p.row.width);
  in_runs(p.row.rows.count, each, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) solve(p, i);
  });
  if (p.weight_parts == nullptr) return;
  const std::int64_t spans = ceil_div(p.row.width, kSpan);
  parallel_for(p.parts() * spans,
               [&](std::int64_t task) { sum_weight_terms(p, task / spans, task % spans * kSpan); });
}

void run_embedding_gradient(const EmbeddingGradientProblem& p) {
  parallel_for(p.rows, [&](std::int64_t place) {
    if (p.starts_run(place)) sum_run(p, place);
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_row_gradients);
HWY_EXPORT(run_embedding_gradient);

void row_gradients(const RowGradientProblem& problem) {
  HWY_DYNAMIC_DISPATCH(run_row_gradients)(problem);
}

void embedding_gradient(const EmbeddingGradientProblem& problem) {
  HWY_DYNAMIC_DISPATCH(run_embedding_gradient)(problem);
}

}  // namespace samebits::cpu
#endif
