#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "samebits/indices.h"
#include "samebits/view.h"

/// The two steps of a gated delta net that carry a state from token to token. A sequence that is
/// cut anywhere, and continued from its state, has the bits of the whole.
///
/// A tensor with a vector for each token is contiguous along that vector, whose size is a multiple
/// of 8, and each vector is aligned to 16 bytes. Workspaces are aligned to 16 bytes too.
namespace samebits {

/// Which tokens make up each sequence, and where its state is. A GPU reads the indices itself, so a
/// graph follows them. The CPU refuses indices that break the rules here. On a GPU they give an
/// undefined result, and reach no memory outside the tensors.
struct Sequences {
  /// Without `offsets`, the tokens are this many sequences of one length.
  std::int64_t count = 1;
  /// [sequences + 1], rising: sequence i has the tokens from offsets[i] up to offsets[i + 1]. A
  /// token of no sequence gives zeros.
  std::optional<IndexView> offsets = std::nullopt;
  /// [sequences]: which of a pool of states each has. Without them, sequence i has state i. One
  /// with a negative slot starts from zeros, and its state is not kept. Only sequences that have no
  /// tokens may share a slot with another.
  std::optional<IndexView> slots = std::nullopt;
  /// [sequences]: how many tokens each has had before. One that has had none starts from zeros,
  /// whatever its state holds.
  std::optional<IndexView> past = std::nullopt;
};

inline constexpr int kWidestConvolution = 4;

struct ConvolutionOptions {
  Sequences sequences = {};
  /// [states, width - 1, channels], of x's type: each sequence's latest inputs, oldest first. It is
  /// updated in place. Without it, zeros come before each sequence.
  std::optional<View> state = std::nullopt;
};

/// out[t, c] = silu(the sum over i of weight[c, i] * x[t - (width - 1) + i, c]).
///
/// x and `out` are [tokens, channels], and `weight` is [channels, width] with a width from 2 to
/// kWidestConvolution and any strides. All have one type: bf16, fp16 or fp32.
SAMEBITS_API void short_convolution(const View& out, const ConstView& x, const ConstView& weight,
                                    Stream stream, const ConvolutionOptions& options = {});

/// Each has the shape and type of its tensor.
struct ConvolutionGradients {
  View of_x;
  View of_weight;
  /// Of the state before the forward pass.
  std::optional<View> of_state = std::nullopt;
  /// Of the sums before their activation, like x. It is not written at a token of no sequence.
  std::optional<View> of_sums = std::nullopt;
};

struct ConvolutionGradientOptions {
  /// As in the forward pass, but with no `slots` or `past`.
  Sequences sequences = {};
  /// The state before the forward pass, and the gradient of the state after it.
  std::optional<ConstView> state = std::nullopt;
  std::optional<ConstView> of_final_state = std::nullopt;
  std::span<std::byte> workspace = {};
};

SAMEBITS_API void short_convolution_backward(const ConvolutionGradients& out,
                                             const ConstView& gradient, const ConstView& x,
                                             const ConstView& weight, Stream stream,
                                             const ConvolutionGradientOptions& options);
SAMEBITS_API std::int64_t short_convolution_backward_workspace_bytes(const ConstView& x,
                                                                     const ConstView& weight);

inline constexpr int kLargestDeltaHead = 128;

struct DeltaRuleInputs {
  /// [tokens, key heads, K]. With v, they have one type: bf16, fp16 or fp32.
  ConstView q;
  ConstView k;
  /// [tokens, heads, V]. Each key head serves an equal run of these heads. K and V are at most
  /// kLargestDeltaHead.
  ConstView v;
  /// [tokens, heads], in bf16, fp16 or fp32 with any strides. `decay` is a logarithm.
  ConstView decay;
  ConstView beta;
};

/// [heads], in bf16, fp16 or fp32. With these, `decay` and `beta` are as a model projects them, and
/// stand for -exp(a_log) * softplus(decay + dt_bias) and sigmoid(beta).
struct DeltaGates {
  ConstView a_log;
  ConstView dt_bias;
};

struct DeltaRuleOptions {
  Sequences sequences = {};
  /// What multiplies the result, if not 1 / sqrt(K). Rounded to fp32.
  std::optional<double> scale = std::nullopt;
  /// Whether each head of q and of k is divided by sqrt(its sum of squares + 1e-6).
  bool normalize = false;
  std::optional<DeltaGates> gates = std::nullopt;
  /// [states, heads, K, V] in fp32, contiguous along K or along V, and aligned as a token's vectors
  /// are. They may be the same memory. Without the first, every sequence starts from zeros.
  std::optional<ConstView> initial_state = std::nullopt;
  std::optional<View> final_state = std::nullopt;
  std::span<std::byte> workspace = {};
};

/// For each token in turn, with a state S for each head:
///
///     S = exp(decay) * S;  S += k (beta * (v - k^T S))^T;  out = scale * q^T S
///
/// `out` has v's shape and type. A value of `out` or of the final state that is not finite is NaN.
SAMEBITS_API void gated_delta_rule(const View& out, const DeltaRuleInputs& inputs, Stream stream,
                                   const DeltaRuleOptions& options);
SAMEBITS_API std::int64_t gated_delta_rule_workspace_bytes(const DeltaRuleInputs& inputs);

struct DeltaRuleGradients {
  /// Each has the shape and type of its tensor.
  View of_q;
  View of_k;
  View of_v;
  /// [tokens, heads] in fp32. With gates, dt_bias's gradient is the sum of `of_decay` over tokens.
  View of_decay;
  View of_beta;
  /// The same, and only with gates: each token's term of a_log's gradient, for the caller to sum.
  std::optional<View> of_a_log = std::nullopt;
  /// Just when there is an initial state. Both are contiguous along V.
  std::optional<View> of_initial_state = std::nullopt;
};

/// `options` are those of the forward pass, but for the workspace, and with no `final_state`,
/// `slots` or `past`. `of_final_state` is the gradient of the states after the forward pass.
SAMEBITS_API void gated_delta_rule_backward(const DeltaRuleGradients& out,
                                            const ConstView& gradient,
                                            const std::optional<ConstView>& of_final_state,
                                            const DeltaRuleInputs& inputs, Stream stream,
                                            const DeltaRuleOptions& options);
SAMEBITS_API std::int64_t gated_delta_rule_backward_workspace_bytes(const DeltaRuleInputs& inputs);

}  // namespace samebits
