// The CPU's steps around the products are plain loops already, so the scalar arithmetic has them
// too.
#include "cli/expert_cases.h"

#include "cli/case_memory.h"
#include "cli/seeded.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr std::int64_t kExperts = 12;
constexpr std::int64_t kChosen = 3;

template <class Void>
BasicView<Void> item(const BasicView<Void>& all, std::int64_t index) {
  return {all.narrow(0, index, 1).data, all.dtype, all.device, {all.shape[1], all.shape[2]}};
}

class Evaluator : public CaseMemory {
 public:
  using CaseMemory::CaseMemory;

  void run() {
    const ConstView x = rows_of(seeded({case_.m, case_.k}, case_.dtype, 1, case_.exponent));
    const ConstView weights = choose();
    const ConstView hidden = activated(x);
    const View results = scratch({count(), case_.k}, case_.dtype);
    multiply(results, hidden, weight(3, case_.k, case_.n));
    combine(result(x.shape, x.dtype), results, places(), offsets(), {}, {weights, case_.shards});
    if (case_.op == "experts_backward") differentiate(hidden, results, weights);
  }

 private:
  std::int64_t count() const { return rows_ * kChosen; }
  IndexView offsets() const { return {sorted_.offsets.data(), device_, {kExperts + 1}}; }
  IndexView tokens() const { return {sorted_.tokens.data(), device_, {count()}}; }
  IndexView places() const { return {sorted_.places.data(), device_, {rows_, kChosen}}; }

  template <class Integer>
  static std::span<Integer> integers(const View& words) {
    return {static_cast<Integer*>(words.data), words.bytes() / sizeof(Integer)};
  }

  // Returns the weights.
  ConstView choose() {
    RouteOptions options;
    if (case_.op.ends_with("/sigmoid")) {
      options = {Scoring::kSigmoid, true, place(seeded({kExperts}, DType::kFloat32, 6, -3)), 2.5};
    }
    const View weights = result({rows_, kChosen}, DType::kFloat32);
    const auto chosen = integers<std::int64_t>(result({rows_, 2 * kChosen}, DType::kFloat32));
    route(weights, chosen, drawn(5, kExperts), {}, options);
    const auto room = [&](std::int64_t size) {
      return integers<std::int32_t>(scratch({size}, DType::kFloat32));
    };
    sorted_ = {room(kExperts + 1), room(count()), room(count())};
    const IndexView choices{chosen.data(), device_, {rows_, kChosen}};
    sort_by_expert(sorted_, choices, {},
                   {.workspace = workspace(sort_by_expert_workspace_bytes(choices, kExperts))});
    return weights;
  }

  Operand weight(std::uint64_t seed, std::int64_t n, std::int64_t k) {
    const ConstView plain = place(seeded({kExperts, n, k}, case_.dtype, seed, -4));
    if (!case_.is_fp8_product()) return plain;
    return ConstQuantizedView(quantized(plain, Scheme::kBlock));
  }

  ConstView activated(const ConstView& x) {
    const Operand gate_up = weight(2, 2 * case_.n, case_.k);
    const View out = scratch({count(), case_.n}, x.dtype);
    if (how_.device && !how_.unfused) {
      multiply(out, x, gate_up, {.tokens = tokens(), .gate = Activation::kSiluMul});
      return out;
    }
    const View gathered = scratch({count(), case_.k}, x.dtype);
    const View both = scratch({count(), 2 * case_.n}, x.dtype);
    gather_rows(gathered, x, tokens(), {});
    multiply(both, gathered, gate_up);
    how_.device ? silu_mul(out, both, {}) : scalar::silu_mul(out, both);
    return out;
  }

  // On the CPU: calls visit(expert, a function that takes its rows of a matrix).
  template <class Visit>
  void for_each_expert(Visit visit) const {
    for (std::int64_t expert = 0; expert < kExperts; ++expert) {
      const std::int64_t first = sorted_.offsets[expert];
      const std::int64_t rows = sorted_.offsets[expert + 1] - first;
      visit(expert, [&](const auto& all) { return all.narrow(0, first, rows); });
    }
  }

  void multiply(const View& out, const ConstView& x, const Operand& w,
                GroupedOptions options = {}) {
    if (how_.device) {
      options.workspace = workspace(grouped_linear_workspace_bytes(out, x, w, offsets(), options));
      return grouped_linear(out, x, w, offsets(), {}, options);
    }
    for_each_expert([&](std::int64_t expert, const auto& own) {
      const auto* fp8 = std::get_if<ConstQuantizedView>(&w);
      if (fp8 == nullptr) {
        return scalar::linear(own(out), own(x), item(std::get<ConstView>(w), expert));
      }
      scalar::linear(own(out), quantized(own(x), Scheme::kGroup),
                     {item(fp8->data, expert), item(fp8->scale, expert), Scheme::kBlock});
    });
  }

  // As far as the last weight's gradient.
  void differentiate(const ConstView& hidden, const ConstView& results, const ConstView& weights) {
    const CombineGradients of{result(results.shape, results.dtype),
                              result(weights.shape, DType::kFloat32)};
    combine_backward(of, drawn(4, case_.k), results, places(), offsets(), weights, {});
    const View of_weight = result({kExperts, case_.k, case_.n}, case_.dtype);
    if (how_.device) return grouped_weight_gradient(of_weight, of.of_rows, hidden, offsets(), {});
    for_each_expert([&](std::int64_t expert, const auto& own) {
      scalar::matmul(item(of_weight, expert), own(of.of_rows).transpose(0, 1), own(hidden));
    });
  }

  ExpertRows sorted_;
};

}  // namespace

std::vector<Tensor> evaluate_experts(const Case& c, const Evaluation& how) {
  Evaluator evaluator(c, how);
  evaluator.run();
  return evaluator.results();
}

}  // namespace samebits::cli
