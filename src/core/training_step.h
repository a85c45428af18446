// Exact sums, and the optimizer. The arguments have been checked, and there is at
// least one value.
#pragma once

#include <cstdint>
#include <variant>

#include "arith/adamw.h"
#include "arith/fixed_point.h"
#include "arith/row_gradients.h"
#include "core/dispatch.h"
#include "core/grouped_problem.h"

namespace samebits {

struct FixedSums {
  arith::Fixed* data = nullptr;
  std::int64_t* overflow = nullptr;
  int unit_exponent = 0;

  SAMEBITS_HD arith::TermRounder rounder() const { return arith::TermRounder(unit_exponent); }

  // Any number of threads may call it at once.
  SAMEBITS_HD void report(const arith::TermRounder& rounder) const {
    if (!rounder.has_overflowed()) return;
#ifdef __CUDA_ARCH__
    atomicExch(reinterpret_cast<unsigned long long*>(overflow), 1);
#else
    __atomic_store_n(overflow, 1, __ATOMIC_RELAXED);
#endif
  }
};

// Which of `rows` rows each sequence has in each group.
struct SequenceSpans {
  Indices starts;
  Indices ends;
  int count = 0;
  int rows = 0;

  SAMEBITS_HD RowRange range(int group, int sequence) const {
    const std::int64_t first = lesser(greater(starts.at(group, sequence), 0), rows);
    const std::int64_t end = lesser(greater(ends.at(group, sequence), first), rows);
    return {static_cast<int>(first), static_cast<int>(end)};
  }
};

struct ProductTerms {
  // Its groups divide K, and have no offsets. Its fp32 output has the sums' strides, and no memory.
  GroupedProblem product;
  SequenceSpans spans;
  FixedSums sums;
};

struct RowTerms {
  Matrix<const void> terms;
  Matrix<const void> factors;               // of the terms' type, if there are any
  const arith::Moments* moments = nullptr;  // if so, a row's factors are standardized
  Indices targets;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t target_count = 0;
  FixedSums sums;

  // Or -1 for a row that is skipped.
  SAMEBITS_HD std::int64_t target(std::int64_t row) const {
    const std::int64_t found = targets.exists() ? targets.at(row) : 0;
    return found >= 0 && found < target_count ? found : -1;
  }

  // With no moments, a factor stays as it is.
  SAMEBITS_HD arith::Moments moments_of(std::int64_t row) const {
    return moments == nullptr ? arith::Moments{0.0F, 1.0F} : moments[row];
  }

  SAMEBITS_HD float term(float value, float factor, arith::Moments of_row) const {
    return factors.data == nullptr ? value : arith::norm_weight_term(value, factor, of_row);
  }
};

struct SumReading {
  FixedSums sums;
  void* out = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t count = 0;

  SAMEBITS_HD float value(std::int64_t index, bool has_overflowed) const {
    const float sum = arith::from_fixed(sums.data[index], sums.unit_exponent);
    return has_overflowed ? arith::from_bits(arith::kNanBits) : sum;
  }
};

struct SquareTerms {
  const void* x = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t count = 0;
  const float* largest = nullptr;
  arith::Fixed* limbs = nullptr;
};

struct RowChecksums {
  Matrix<const void> x;
  Indices factors;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  arith::Fixed* out = nullptr;

  // Of the values at columns 2 * pair and 2 * pair + 1.
  template <class T>
  SAMEBITS_HD arith::Fixed term(std::int64_t pair, float first, float second) const {
    const auto times = [&](int half, std::uint32_t word) {
      return static_cast<arith::Fixed>(static_cast<std::int32_t>(word)) * factors.at(half, pair);
    };
    const std::uint32_t a = arith::to_bits(first);
    const std::uint32_t b = arith::to_bits(second);
    const arith::Fixed upper = times(0, a >> 16 | (b & 0xFFFF0000U));
    return std::is_same_v<T, arith::BFloat16> ? upper : upper + times(1, (a & 0xFFFFU) | b << 16);
  }
};

struct AdamWStep {
  arith::AdamW settings;
  DType dtype = DType::kFloat32;
  std::int64_t count = 0;
  void* weight = nullptr;
  const void* gradient = nullptr;
  float* mean = nullptr;
  float* mean_square = nullptr;
  float* master = nullptr;   // if the weight has 16 bits
  float* largest = nullptr;  // if the settings keep it
};

using TrainingStep =
    std::variant<ProductTerms, RowTerms, SumReading, SquareTerms, RowChecksums, AdamWStep>;

}  // namespace samebits
