// Exact sums and the optimizer on the CPU. Beside the products they take little time, so they are
// the plain loops of their definitions.
#include <atomic>
#include <memory>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace samebits::cpu {
namespace {

constexpr std::int64_t kValuesPerTask = 1 << 15;

void run(const ProductTerms& p) {
  constexpr std::int64_t kScratchValues = 1 << 21;
  const GemmProblem& whole = p.product.whole;
  const std::int64_t height = lesser(round_up(ceil_div(kScratchValues, whole.n), 256), whole.m);
  const auto terms = std::make_unique_for_overwrite<float[]>(height * whole.n);
  const auto add = [&](int group, RowRange range, std::int64_t row) {
    GemmProblem part = p.product.part(group, range);
    part.m = lesser(height, whole.m - row);
    part.x.data = static_cast<const std::uint16_t*>(part.x.data) + part.x.at(row, 0);
    part.out.data = terms.get();
    gemm(part);
    arith::Fixed* sums = p.sums.data + group * p.product.out_stride + part.out.at(row, 0);
    in_runs(part.m * part.n, kValuesPerTask, [&](std::int64_t first, std::int64_t end) {
      auto rounded = p.sums.rounder();
      for (std::int64_t i = first; i < end; ++i) sums[i] += rounded(terms[i]);
      p.sums.report(rounded);
    });
  };
  for (int group = 0; group < p.product.groups.count; ++group) {
    for (std::int64_t row = 0; row < whole.m; row += height) {
      for (int sequence = 0; sequence < p.spans.count; ++sequence) {
        const RowRange range = p.spans.range(group, sequence);
        if (range.size() > 0) add(group, range, row);
      }
    }
  }
}

template <class T>
float value_at(const Matrix<const void>& matrix, std::int64_t row, std::int64_t column) {
  return arith::widen(static_cast<const T*>(matrix.data)[matrix.at(row, column)]);
}

void run(const RowTerms& p) {
  constexpr std::int64_t kColumnsPerTask = 256;
  with_float(p.terms.dtype, [&]<class T>(T) {
    in_runs(p.width, kColumnsPerTask, [&](std::int64_t first, std::int64_t end) {
      auto rounded = p.sums.rounder();
      for (std::int64_t row = 0; row < p.rows; ++row) {
        const std::int64_t target = p.target(row);
        for (std::int64_t i = first; target >= 0 && i < end; ++i) {
          const float factor = p.factors.data == nullptr ? 0.0F : value_at<T>(p.factors, row, i);
          const float term = p.term(value_at<T>(p.terms, row, i), factor, p.moments_of(row));
          p.sums.data[target * p.width + i] += rounded(term);
        }
      }
      p.sums.report(rounded);
    });
  });
}

void run(const SumReading& p) {
  const bool has_overflowed = *p.sums.overflow != 0;
  with_float(p.dtype, [&]<class T>(T) {
    in_runs(p.count, kValuesPerTask, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t i = first; i < end; ++i) {
        static_cast<T*>(p.out)[i] = arith::narrow<T>(p.value(i, has_overflowed));
      }
    });
  });
}

void run(const SquareTerms& p) {
  with_float(p.dtype, [&]<class T>(T) {
    in_runs(p.count, kValuesPerTask, [&](std::int64_t first, std::int64_t end) {
      arith::SquareSum sum(*p.largest);
      for (std::int64_t i = first; i < end; ++i)
        sum.add(arith::widen(static_cast<const T*>(p.x)[i]));
      for (int i = 0; i < kSquareLimbs; ++i) {
        std::atomic_ref(p.limbs[i]).fetch_add(sum.limbs[i], std::memory_order_relaxed);
      }
    });
  });
}

void run(const RowChecksums& p) {
  with_float(p.x.dtype, [&]<class T>(T) {
    in_runs(p.rows, kValuesPerTask / (p.width + 1) + 1, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        arith::Fixed sum = 0;
        for (std::int64_t i = 0; i < p.width; i += 2) {
          const float second = i + 1 < p.width ? value_at<T>(p.x, row, i + 1) : 0.0F;
          sum += p.term<T>(i / 2, value_at<T>(p.x, row, i), second);
        }
        p.out[row] = sum;
      }
    });
  });
}

template <class T>
void step(const AdamWStep p, std::int64_t first, std::int64_t end) {
  auto* weights = static_cast<T*>(p.weight);
  for (std::int64_t i = first; i < end; ++i) {
    const arith::AdamWValue value = p.settings.step<T>(
        {sizeof(T) == 2 ? p.master[i] : 0.0F, p.mean[i], p.mean_square[i],
         p.largest != nullptr ? p.largest[i] : 0.0F},
        arith::widen(weights[i]), arith::widen(static_cast<const T*>(p.gradient)[i]));
    weights[i] = arith::narrow<T>(value.master);
    p.mean[i] = arith::narrow<float>(value.mean);
    p.mean_square[i] = arith::narrow<float>(value.mean_square);
    if (sizeof(T) == 2) p.master[i] = arith::narrow<float>(value.master);
    if (p.largest != nullptr) p.largest[i] = arith::narrow<float>(value.largest);
  }
}

void run(const AdamWStep& p) {
  with_float(p.dtype, [&]<class T>(T) {
    in_runs(p.count, kValuesPerTask,
            [&](std::int64_t first, std::int64_t end) { step<T>(p, first, end); });
  });
}

}  // namespace

void training_step(const TrainingStep& step) {
  std::visit([](const auto& problem) { run(problem); }, step);
}

}  // namespace samebits::cpu
