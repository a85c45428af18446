// From the public arguments to a checked problem for a back end, or none if there is nothing to
// write. The kernels and the scalar loops share these, so they accept and refuse the same things.
#pragma once

#include <optional>
#include <variant>

#include "core/attention_problem.h"
#include "core/gemm_problem.h"
#include "core/gradient_problem.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"
#include "samebits/attention.h"
#include "samebits/gradients.h"
#include "samebits/logprobs.h"
#include "samebits/matmul.h"
#include "samebits/norm.h"
#include "samebits/quantize.h"
#include "samebits/reduce.h"
#include "samebits/rope.h"
#include "samebits/sample.h"

namespace samebits {

// An operand that is absent if `view` is null.
template <class Void>
RowOperand<Void> along_row(const BasicView<Void>* view) {
  return view ? RowOperand<Void>{view->data, view->dtype, view->strides[-1]} : RowOperand<Void>{};
}

std::optional<GemmProblem> linear_problem(Device device, const View& out, const ConstView& x,
                                          const ConstView& weight, const LinearOptions& options);

// For checked arguments that are not MXFP8.
std::optional<GemmProblem> fp8_problem(const View& out, const ConstQuantizedView& x,
                                       const ConstQuantizedView& weight,
                                       const LinearOptions& options);

std::optional<GemmProblem> matmul_problem(Device device, const View& out, const ConstView& a,
                                          const ConstView& b, const MatmulOptions& options);

std::optional<AttentionProblem> attention_problem(Device device, const View& out,
                                                  const std::optional<View>& lse,
                                                  const ConstView& q, const ConstView& k,
                                                  const ConstView& v,
                                                  const AttentionOptions& options);

// If there is none, the gradients of k and v are still to be cleared.
std::optional<AttentionGradientProblem> attention_gradient_problem(Device device,
                                                                   const AttentionGradients& out,
                                                                   const ConstView& gradient,
                                                                   const AttentionPass& forward,
                                                                   const AttentionOptions& options);

std::optional<RopeProblem> rope_problem(Device device, const View& q_out, const View& k_out,
                                        const ConstView& q, const ConstView& k,
                                        const IndexView& positions, const ConstView& frequencies,
                                        const RopeOptions& options);

std::optional<SampleProblem> sample_problem(Device device, const Samples& out,
                                            const ConstView& logits, const IndexView& seeds,
                                            const IndexView& positions,
                                            const SampleOptions& options);

std::optional<ScoreProblem> score_problem(Device device, const Scores& out, const ConstView& logits,
                                          const IndexView& tokens, const LogprobOptions& options);

enum class Norm : std::uint8_t { kRms, kLayer };

using RowOutput = std::variant<View, QuantizedView>;

std::optional<RowProblem> activation_problem(Device device, Activation activation,
                                             const RowOutput& out, const ConstView& x);
std::optional<RowProblem> activation_problem(Device device, Activation activation, const View& out,
                                             const ConstView& x, const ConstView& up);
std::optional<RowProblem> softcap_problem(Device device, const View& out, const ConstView& x,
                                          double cap);
std::optional<RowProblem> add_problem(Device device, const View& out, const ConstView& x,
                                      const ConstView& residual);

std::optional<RowProblem> rms_norm_problem(Device device, const RowOutput& out, const ConstView& x,
                                           const NormOptions& options);

std::optional<RowProblem> add_rms_norm_problem(Device device, const RowOutput& out,
                                               const View& total, const ConstView& x,
                                               const ConstView& residual,
                                               const NormOptions& options);

std::optional<RowProblem> layer_norm_problem(Device device, const RowOutput& out,
                                             const ConstView& x, const LayerNormOptions& options);

std::optional<RowProblem> add_layer_norm_problem(Device device, const RowOutput& out,
                                                 const View& total, const ConstView& x,
                                                 const ConstView& residual,
                                                 const LayerNormOptions& options);

std::optional<RowProblem> softmax_problem(Device device, const View& out, const ConstView& x);
std::optional<RowProblem> log_softmax_problem(Device device, const View& out, const ConstView& x);

std::optional<RowProblem> sum_problem(Device device, const View& out, const ConstView& x);
std::optional<RowProblem> mean_problem(Device device, const View& out, const ConstView& x,
                                       const MeanOptions& options);

std::optional<RowProblem> quantize_problem(Device device, const QuantizedView& out,
                                           const ConstView& x);

std::optional<RowProblem> dequantize_problem(Device device, const View& out,
                                             const ConstQuantizedView& x);

// To bf16, through MXFP8. For `linear`, which has checked the arguments.
std::optional<RowProblem> round_to_mxfp8_problem(const View& out, const ConstView& x);

std::optional<RowGradientProblem> activation_gradient_problem(Device device, Activation activation,
                                                              const View& of_x,
                                                              const ConstView& gradient,
                                                              const ConstView& x);
std::optional<RowGradientProblem> softcap_gradient_problem(Device device, const View& of_x,
                                                           const ConstView& gradient,
                                                           const ConstView& x, double cap);
// Without the memory for the weight's gradient.
std::optional<RowGradientProblem> norm_gradient_problem(Device device, Norm norm, const View& of_x,
                                                        const ConstView& gradient,
                                                        const ConstView& x,
                                                        const NormGradientOptions& options);
std::optional<RowGradientProblem> softmax_gradient_problem(Device device,
                                                           RowGradientProblem::Formula formula,
                                                           const View& of_x,
                                                           const ConstView& gradient,
                                                           const ConstView& y);
std::optional<RowGradientProblem> score_gradient_problem(
    Device device, const View& of_logits, const ScoreGradients& gradients, const ConstView& logits,
    const IndexView& tokens, std::int64_t first_token, const LogprobOptions& options);
// If there is none, the table's gradient is still to be cleared.
std::optional<EmbeddingGradientProblem> embedding_gradient_problem(Device device,
                                                                   const View& of_weight,
                                                                   const ConstView& gradient,
                                                                   const IndexView& sorted_tokens,
                                                                   const IndexView& order);

}  // namespace samebits
