// Row operations on the CPU: the sinks, and how rows are dealt to threads. A row passes through a
// small fp32 buffer a span at a time.
#include "cpu/targets.h"

#include <algorithm>
#include <vector>

#include "core/float_environment.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/producers_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

// Calls visit(span) for each span of the producer's row.
template <class Visit>
void for_each_span(const RowProblem& p, const Producer& producer, Pass pass, Visit visit) {
  for (std::int64_t first = 0; first < p.width; first += kSpan) {
    Span span(first, p.width);
    producer.fill(span, pass);
    visit(span);
  }
}

std::uint32_t largest_magnitude(std::span<const float> values) {
  std::uint32_t amax = 0;
  for (const float value : values) amax = greater(amax, arith::magnitude_bits(value));
  return amax;
}

// Raises amax[g] to the largest magnitude in group g of the row.
void measure(const RowProblem& p, const Producer& producer, std::uint32_t* amax) {
  for_each_span(p, producer, Pass::kEarlier, [&](Span& span) {
    span.for_each_group(p.scheme, [&](std::int64_t group, std::span<float> values) {
      amax[group] = greater(amax[group], largest_magnitude(values));
    });
  });
}

// Writes the row in e4m3, with the scales that are in memory. One that is the row's own is first
// computed, if it is of a group.
template <class Scale>
void encode(const RowProblem& p, const Producer& producer, const Offsets& offsets) {
  const bool computes = p.scheme == Scheme::kGroup || p.scheme == Scheme::kMxfp8;
  for_each_span(p, producer, Pass::kLast, [&](Span& span) {
    span.for_each_group(p.scheme, [&](std::int64_t group, std::span<float> values) HWY_ATTR {
      auto& scale = p.scale<Scale>(offsets, group);
      if (computes) scale = arith::scale_of<Scale>(largest_magnitude(values));
      const float multiplier = arith::multiplier_of(scale);
      for (float& value : values) value *= multiplier;
    });
    span.store<arith::E4M3>(p.out, offsets.of[RowProblem::kOut]);
  });
}

void round_to_mxfp8(Span& span) {
  span.for_each_group(Scheme::kMxfp8, [](std::int64_t, std::span<float> values) HWY_ATTR {
    const auto scale = arith::scale_of<arith::E8M0>(largest_magnitude(values));
    const float multiplier = arith::multiplier_of(scale);
    for (float& value : values) {
      value = arith::dequantize<arith::BFloat16>(arith::round_to<arith::E4M3>(value * multiplier),
                                                 scale);
    }
  });
}

// Scales that rows share are in memory by now.
void drain(const RowProblem& p, const Producer& producer, const Offsets& offsets) {
  if (p.sink == RowProblem::Sink::kMean) {
    const float tree = row_tree(p.width, [&](Span& span) { producer.fill(span, Pass::kLast); });
    store_float(p.summary.data, p.summary.dtype, offsets.of[RowProblem::kSummary],
                arith::row_mean(tree, p.count));
  } else if (p.sink == RowProblem::Sink::kQuantize) {
    if (p.scheme == Scheme::kToken) {
      std::uint32_t amax = 0;
      measure(p, producer, &amax);
      p.scale<float>(offsets, 0) = arith::scale_of<float>(amax);
    }
    with_scale(p.scheme, [&]<class Scale>(Scale) { encode<Scale>(p, producer, offsets); });
  } else {
    for_each_span(p, producer, Pass::kLast, [&](Span& span) {
      if (p.sink == RowProblem::Sink::kRoundToMxfp8) round_to_mxfp8(span);
      with_float(p.out.dtype,
                 [&]<class T>(T) { span.store<T>(p.out, offsets.of[RowProblem::kOut]); });
    });
  }
}

// The rows of one task.
struct Rows {
  std::int64_t first;
  std::int64_t end;

  void for_each(const RowProblem& p, const Drain& visit) const {
    for (std::int64_t row = first; row < end; ++row) produce(p, row, visit);
  }

  // The largest magnitude of each of `groups`, over all of these rows.
  std::vector<std::uint32_t> amax(const RowProblem& p, std::int64_t groups) const {
    std::vector<std::uint32_t> largest(groups);
    for_each(
        p, [&](const Producer& producer, const Offsets&) { measure(p, producer, largest.data()); });
    return largest;
  }
};

// Tasks are bands where the rows of a band share the scales that are computed.
class Tasks {
 public:
  Tasks(const RowProblem& p, bool banded)
      : matrix_rows_(banded ? p.matrix_rows : p.rows.count),
        task_rows_(banded ? kBandRows : ceil_div(kValuesPerTask, p.width + 1)),
        per_matrix_(ceil_div(matrix_rows_, task_rows_)),
        count_(p.rows.count / matrix_rows_ * per_matrix_) {}

  std::int64_t count() const { return count_; }

  Rows operator[](std::int64_t task) const {
    const std::int64_t matrix = task / per_matrix_ * matrix_rows_;
    const std::int64_t first = task % per_matrix_ * task_rows_;
    return {matrix + first, matrix + std::min(first + task_rows_, matrix_rows_)};
  }

 private:
  static constexpr std::int64_t kValuesPerTask = 1 << 16;

  std::int64_t matrix_rows_;
  std::int64_t task_rows_;
  std::int64_t per_matrix_;
  std::int64_t count_;
};

void compute_tensor_scale(const RowProblem& p, const Tasks& tasks) {
  std::vector<std::uint32_t> amax(tasks.count());
  parallel_for(tasks.count(), [&](std::int64_t task) { amax[task] = tasks[task].amax(p, 1)[0]; });
  const FloatEnvironment environment;
  p.scale<float>({}, 0) = arith::scale_of<float>(std::ranges::max(amax));
}

void compute_block_scales(const RowProblem& p, const Rows& band) {
  const auto amax = band.amax(p, ceil_div(p.width, kGroupColumns));
  const Offsets offsets = p.offsets(band.first);
  for (std::int64_t group = 0; group < std::ssize(amax); ++group) {
    p.scale<float>(offsets, group) = arith::scale_of<float>(amax[group]);
  }
}

}  // namespace

void run_rows(const RowProblem& p) {
  const bool quantizes = p.sink == RowProblem::Sink::kQuantize;
  const bool banded = quantizes && p.scheme == Scheme::kBlock;
  const Tasks tasks(p, banded);
  if (quantizes && p.scheme == Scheme::kTensor) compute_tensor_scale(p, tasks);
  parallel_for(tasks.count(), [&](std::int64_t task) {
    if (banded) compute_block_scales(p, tasks[task]);
    tasks[task].for_each(
        p, [&](const Producer& producer, const Offsets& offsets) { drain(p, producer, offsets); });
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
