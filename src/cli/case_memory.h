// The tensors of one evaluation of a case.
#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "cli/cases.h"
#include "samebits/quantize.h"

namespace samebits::cli {

// They are on the evaluation's device, and live as long as this does.
class CaseMemory {
 public:
  CaseMemory(const Case& c, const Evaluation& how)
      : case_(c),
        how_(how),
        device_(how.device.value_or(Device::cpu())),
        rows_(how.first_row ? how.rows : c.m) {}

  // Copies on the CPU, of those that `result` has made.
  std::vector<Tensor> results() const;

 protected:
  View place(const ConstView& source, std::int64_t offset = 0);
  // The evaluation's own rows of a matrix that has the case's.
  View rows_of(const ConstView& all);
  ConstView drawn(std::uint64_t seed, std::int64_t width);

  View scratch(const Dims& shape, DType dtype) { return kept_.emplace_back(shape, dtype, device_); }
  View result(const Dims& shape, DType dtype) { return keep(scratch(shape, dtype)); }
  View keep(const View& result) { return results_.emplace_back(result); }
  std::span<std::byte> workspace(std::int64_t bytes);

  QuantizedView blank(const Dims& shape, Scheme scheme);
  void fill(const QuantizedView& out, const ConstView& x) const;
  QuantizedView quantized(const ConstView& x, Scheme scheme);

  // NOLINTBEGIN(*-non-private-member-variables-in-classes): an evaluator reads them on most lines
  const Case& case_;
  const Evaluation& how_;
  const Device device_;
  const std::int64_t rows_;
  // NOLINTEND(*-non-private-member-variables-in-classes)

 private:
  std::deque<Tensor> kept_;
  std::vector<View> results_;
};

}  // namespace samebits::cli
