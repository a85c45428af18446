// The CPU's kernels for these are plain loops already, so the scalar arithmetic has them too.
#include "cli/delta_cases.h"

#include "cli/case_memory.h"
#include "cli/seeded.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kValueSize = 40;
constexpr DType kFp32 = DType::kFloat32;

class Evaluator : public CaseMemory {
 public:
  using CaseMemory::CaseMemory;

  void run() {
    const std::int64_t channels = 2 * case_.k + kHeads * kValueSize;
    const ConstView x = tokens_of(1, channels, case_.exponent);
    const ConstView weight = place(seeded({channels, kWidestConvolution}, case_.dtype, 2, -1));
    const View mixed = scratch(x.shape, x.dtype);
    short_convolution(mixed, x, weight, {}, {.sequences = {rows_}});

    const DeltaRuleInputs inputs{heads_of(mixed, 0, 1, case_.k),
                                 heads_of(mixed, case_.k, 1, case_.k),
                                 heads_of(mixed, 2 * case_.k, kHeads, kValueSize),
                                 tokens_of(3, kHeads), tokens_of(4, kHeads)};
    DeltaRuleOptions options{.sequences = {rows_},
                             .normalize = true,
                             .gates = DeltaGates{place(seeded({kHeads}, kFp32, 5, 0, -3)),
                                                 place(seeded({kHeads}, kFp32, 6, 0))}};
    if (case_.op == "delta_net") {
      options.final_state = result({rows_, kHeads, case_.k, kValueSize}, kFp32);
      options.workspace = workspace(gated_delta_rule_workspace_bytes(inputs));
      return gated_delta_rule(like(inputs.v), inputs, {}, options);
    }
    const DeltaRuleGradients of{like(inputs.q),           like(inputs.k),
                                like(inputs.v),           like(inputs.decay, kFp32),
                                like(inputs.beta, kFp32), scratch(inputs.decay.shape, kFp32)};
    options.workspace = workspace(gated_delta_rule_backward_workspace_bytes(inputs));
    gated_delta_rule_backward(of, inputs.v, std::nullopt, inputs, {}, options);
    short_convolution_backward(
        {like(x), scratch(weight.shape, x.dtype)}, mixed, x, weight, {},
        {.sequences = {rows_},
         .workspace = workspace(short_convolution_backward_workspace_bytes(x, weight))});
  }

 private:
  // The evaluation's own, [tokens, width].
  ConstView tokens_of(std::uint64_t seed, std::int64_t width, int exponent = 0) {
    const Tensor all = seeded({case_.m * case_.n, width}, case_.dtype, seed, exponent);
    return place(all.view().narrow(0, how_.first_row.value_or(0) * case_.n, rows_ * case_.n));
  }

  static ConstView heads_of(const View& all, std::int64_t first, std::int64_t heads,
                            std::int64_t size) {
    return {all.narrow(1, first, size).data,
            all.dtype,
            all.device,
            {all.shape[0], heads, size},
            {all.shape[1], size, 1}};
  }

  // A result that is kept with a row for each sequence.
  View like(const ConstView& x, std::optional<DType> dtype = std::nullopt) {
    const View rows = result({rows_, x.count() / rows_}, dtype.value_or(x.dtype));
    return {rows.data, rows.dtype, device_, x.shape};
  }
};

}  // namespace

std::vector<Tensor> evaluate_delta_net(const Case& c, const Evaluation& how) {
  Evaluator evaluator(c, how);
  evaluator.run();
  return evaluator.results();
}

}  // namespace samebits::cli
