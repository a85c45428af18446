#include "cli/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "cli/seeded.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;

// These digests are the promise that a release keeps its predecessors' bits. Add cases; never
// change one. The tests compute each again from the reference.
constexpr Case kCases[] = {
#include "cli/stored_cases.inc"
};

Tensor add_on_host(const ConstView& a, const ConstView& b) {
  std::vector<float> sums(a.count());
  std::vector<float> others(a.count());
  const View wide{sums.data(), kFp32, Device::cpu(), a.shape};
  scalar::convert(wide, Tensor::copy_of(a, Device::cpu()));
  scalar::convert({others.data(), kFp32, Device::cpu(), a.shape},
                  Tensor::copy_of(b, Device::cpu()));
  std::ranges::transform(sums, others, sums.begin(), std::plus{});
  Tensor total(a.shape, a.dtype);
  scalar::convert(total, wide);
  return total;
}

class Evaluator {
 public:
  Evaluator(const Case& c, const Evaluation& how)
      : case_(c),
        how_(how),
        device_(how.device.value_or(Device::cpu())),
        rows_(how.first_row ? how.rows : c.m) {}

  std::vector<Tensor> run() {
    const ConstView a = rows_of(seeded({case_.m, case_.k}, case_.dtype, 1, case_.exponent));
    if (case_.op == "linear" || case_.op == "addmm") {
      multiply(a);
    } else if (case_.op.ends_with("rms_norm")) {
      normalize(a);
    } else {
      transform(a);
    }
    std::vector<Tensor> results;
    results.reserve(results_.size());
    for (const View& result : results_) results.push_back(Tensor::copy_of(result, Device::cpu()));
    return results;
  }

 private:
  void multiply(const ConstView& a) {
    const ConstView b = place(seeded({case_.n, case_.k}, case_.dtype, 2, -3));
    const ConstView bias = place(seeded({case_.n}, case_.dtype, 3, case_.exponent - 3));
    const View out = result({rows_, case_.n}, case_.dtype);
    if (case_.op == "linear") {
      const LinearOptions options{bias, case_.shards};
      return how_.device ? linear(out, a, b, {}, options) : scalar::linear(out, a, b, options);
    }
    const MatmulOptions options{.addend = bias, .alpha = 0.3, .beta = -1.7};
    const ConstView right = b.transpose(0, 1);
    how_.device ? matmul(out, a, right, {}, options) : scalar::matmul(out, a, right, options);
  }

  void normalize(const ConstView& a) {
    const NormOptions options{.weight = place(seeded({case_.k}, case_.dtype, 3, -3, 1))};
    const View out = result(a.shape, a.dtype);
    if (case_.op == "rms_norm") {
      return how_.device ? rms_norm(out, a, {}, options) : scalar::rms_norm(out, a, options);
    }
    const ConstView residual = rows_of(seeded({case_.m, case_.k}, case_.dtype, 2, -3));
    const View total = result(a.shape, a.dtype);
    if (how_.unfused) {
      copy(total, add_on_host(a, residual), {});
      return rms_norm(out, total, {}, options);
    }
    how_.device ? add_rms_norm(out, total, a, residual, {}, options)
                : scalar::add_rms_norm(out, total, a, residual, options);
  }

  void transform(const ConstView& a) {
    if (case_.op == "quantize") {
      const QuantizedView out{result(a.shape, DType::kFloat8E4M3), result({rows_, 1}, kFp32)};
      return how_.device ? quantize(out, a, {}) : scalar::quantize(out, a);
    }
    const View out = result(case_.op.ends_with("softmax") ? a.shape : Dims{rows_}, a.dtype);
    if (case_.op == "softmax") return how_.device ? softmax(out, a, {}) : scalar::softmax(out, a);
    if (case_.op == "sum") return how_.device ? sum(out, a, {}) : scalar::sum(out, a);
    if (case_.op == "mean") return how_.device ? mean(out, a, {}) : scalar::mean(out, a);
    how_.device ? log_softmax(out, a, {}) : scalar::log_softmax(out, a);
  }

  View place(const ConstView& source, std::int64_t offset = 0) {
    Tensor& memory = kept_.emplace_back(Dims{source.count() + offset}, source.dtype, device_);
    const View view{memory.view().narrow(0, offset, source.count()).data, source.dtype, device_,
                    source.shape};
    copy(view, source, {});
    return view;
  }

  View rows_of(const ConstView& all) {
    return how_.first_row ? place(all.narrow(0, *how_.first_row, rows_), 1) : place(all);
  }

  View result(const Dims& shape, DType dtype) {
    return results_.emplace_back(kept_.emplace_back(shape, dtype, device_));
  }

  const Case& case_;
  const Evaluation& how_;
  Device device_;
  std::int64_t rows_;
  std::deque<Tensor> kept_;
  std::vector<View> results_;
};

}  // namespace

std::string Case::name() const {
  return fmt::format("{} {} m={} n={} k={} shards={} exponent={}", op, to_string(dtype), m, n, k,
                     shards, exponent);
}

std::span<const Case> stored_cases() { return kCases; }

std::vector<Tensor> evaluate(const Case& c, const Evaluation& how) {
  return Evaluator(c, how).run();
}

}  // namespace samebits::cli
