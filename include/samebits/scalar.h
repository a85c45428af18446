#pragma once

#include "samebits/activation.h"
#include "samebits/attention.h"
#include "samebits/gradients.h"
#include "samebits/logprobs.h"
#include "samebits/matmul.h"
#include "samebits/norm.h"
#include "samebits/quantize.h"
#include "samebits/reduce.h"
#include "samebits/rope.h"
#include "samebits/sample.h"

/// The arithmetic in plain loops on one CPU thread: slow, and there to check the kernels against.
/// Each function takes what its namesake takes, on the CPU, and gives the same bits. Nothing here
/// is fused with `quantize`, and nothing needs a workspace.
namespace samebits::scalar {

SAMEBITS_API void linear(const View& out, const ConstView& x, const ConstView& weight,
                         const LinearOptions& options = {});
SAMEBITS_API void linear(const View& out, const ConstQuantizedView& x,
                         const ConstQuantizedView& weight, const LinearOptions& options = {});
SAMEBITS_API void matmul(const View& out, const ConstView& a, const ConstView& b,
                         const MatmulOptions& options = {});
SAMEBITS_API void rms_norm(const View& out, const ConstView& x, const NormOptions& options = {});
SAMEBITS_API void add_rms_norm(const View& out, const View& total, const ConstView& x,
                               const ConstView& residual, const NormOptions& options = {});
SAMEBITS_API void layer_norm(const View& out, const ConstView& x,
                             const LayerNormOptions& options = {});
SAMEBITS_API void add_layer_norm(const View& out, const View& total, const ConstView& x,
                                 const ConstView& residual, const LayerNormOptions& options = {});
SAMEBITS_API void activate(Activation activation, const View& out, const ConstView& x);
SAMEBITS_API void relu2(const View& out, const ConstView& x);
SAMEBITS_API void silu_mul(const View& out, const ConstView& x);
SAMEBITS_API void softcap(const View& out, const ConstView& x, double cap);
SAMEBITS_API void softmax(const View& out, const ConstView& x);
SAMEBITS_API void log_softmax(const View& out, const ConstView& x);
SAMEBITS_API void sum(const View& out, const ConstView& x);
SAMEBITS_API void mean(const View& out, const ConstView& x, const MeanOptions& options = {});
SAMEBITS_API void quantize(const QuantizedView& out, const ConstView& x);
SAMEBITS_API void dequantize(const View& out, const ConstQuantizedView& x);
SAMEBITS_API void attention(const View& out, const ConstView& q, const ConstView& k,
                            const ConstView& v, const AttentionOptions& options = {});
SAMEBITS_API void attention(const View& out, const View& lse, const ConstView& q,
                            const ConstView& k, const ConstView& v,
                            const AttentionOptions& options = {});
SAMEBITS_API void rope(const View& q_out, const View& k_out, const ConstView& q, const ConstView& k,
                       const IndexView& positions, const ConstView& frequencies,
                       const RopeOptions& options = {});
SAMEBITS_API void sample(const Samples& out, const ConstView& logits, const IndexView& seeds,
                         const IndexView& positions, const SampleOptions& options = {});
SAMEBITS_API void logprobs(const Scores& out, const ConstView& logits, const IndexView& tokens,
                           const LogprobOptions& options = {});

SAMEBITS_API void activate_backward(Activation activation, const View& of_x,
                                    const ConstView& gradient, const ConstView& x);
SAMEBITS_API void rms_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                                    const NormGradientOptions& options = {});
SAMEBITS_API void layer_norm_backward(const View& of_x, const ConstView& gradient,
                                      const ConstView& x, const NormGradientOptions& options);
SAMEBITS_API void softcap_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                                   double cap);
SAMEBITS_API void softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y);
SAMEBITS_API void log_softmax_backward(const View& of_x, const ConstView& gradient,
                                       const ConstView& y);
SAMEBITS_API void logprobs_backward(const View& of_logits, const ScoreGradients& gradients,
                                    const ConstView& logits, const IndexView& tokens,
                                    std::int64_t first_token, const LogprobOptions& options = {});
SAMEBITS_API void embedding_backward(const View& of_weight, const ConstView& gradient,
                                     const IndexView& sorted_tokens, const IndexView& order);
SAMEBITS_API void attention_backward(const AttentionGradients& out, const ConstView& gradient,
                                     const AttentionPass& forward,
                                     const AttentionOptions& options = {});

/// Rounds contiguous `from` to the type of `to`, to nearest even. e4m3 saturates at 448. The
/// values of `from` need not be aligned, so it may point into a mapped file.
SAMEBITS_API void convert(const View& to, const ConstView& from);

}  // namespace samebits::scalar
