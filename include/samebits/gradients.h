#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "samebits/activation.h"
#include "samebits/attention.h"
#include "samebits/exact_sums.h"
#include "samebits/indices.h"
#include "samebits/view.h"

// The backward passes. In each, `gradient` is that of the forward pass's result, and `of_x` is
// where that of x goes. A product's gradients are products, and RoPE's is RoPE with its frequencies
// negated.
namespace samebits {

/// `of_x` has x's shape, and all three have one type.
SAMEBITS_API void activate_backward(Activation activation, const View& of_x,
                                    const ConstView& gradient, const ConstView& x, Stream stream);

/// For a gated activation of two tensors. `of_x` and `of_up` have the same strides.
SAMEBITS_API void activate_backward(Activation activation, const View& of_x, const View& of_up,
                                    const ConstView& gradient, const ConstView& x,
                                    const ConstView& up, Stream stream);
SAMEBITS_API void silu_mul_backward(const View& of_x, const View& of_up, const ConstView& gradient,
                                    const ConstView& x, const ConstView& up, Stream stream);

/// `of_x` is bf16, fp16 or fp32, whatever the type of the other two.
SAMEBITS_API void softcap_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                                   double cap, Stream stream);

struct NormGradientOptions {
  /// As in the forward pass.
  std::optional<ConstView> weight = std::nullopt;
  double eps = 1e-6;
  /// For `add_rms_norm`, whose `total` is then x here: the gradient of that total. It is added to
  /// `of_x` before rounding.
  std::optional<ConstView> of_total = std::nullopt;
  /// [N], in bf16, fp16 or fp32. It is a sum over all rows, and needs the workspace.
  std::optional<View> of_weight = std::nullopt;
  /// `rms_norm_backward_workspace_bytes` on the device, aligned to 16 bytes.
  std::span<std::byte> workspace = {};
  /// As in the forward pass.
  bool zero_centered = false;
  /// [1, N], in place of `of_weight`, for an x that is [rows, N]. Each row's term of the weight's
  /// gradient is added to these. That needs the workspace too.
  std::optional<ExactSums> weight_sums = std::nullopt;
};

SAMEBITS_API void rms_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                                    Stream stream, const NormGradientOptions& options = {});
SAMEBITS_API std::int64_t rms_norm_backward_workspace_bytes(const ConstView& x);

/// It needs the same workspace. Set `eps`, whose default here is not `layer_norm`'s. The bias's
/// gradient is the `sum` of `gradient` over the rows.
SAMEBITS_API void layer_norm_backward(const View& of_x, const ConstView& gradient,
                                      const ConstView& x, Stream stream,
                                      const NormGradientOptions& options);

/// These take the forward pass's result `y`, whose type `gradient` has too.
SAMEBITS_API void softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y,
                                   Stream stream);
SAMEBITS_API void log_softmax_backward(const View& of_x, const ConstView& gradient,
                                       const ConstView& y, Stream stream);

/// The gradient of an embedding table, which is contiguous and [vocabulary, N]. `gradient` is
/// [rows, N]. `sorted_tokens` are the rows' tokens after a stable sort, and `order` has the row
/// that each came from. A token's rows are added in that order, in fp32. A token outside the
/// vocabulary is passed over.
SAMEBITS_API void embedding_backward(const View& of_weight, const ConstView& gradient,
                                     const IndexView& sorted_tokens, const IndexView& order,
                                     Stream stream);

/// What `attention` was given, and what it gave.
struct AttentionPass {
  ConstView q;
  ConstView k;
  ConstView v;
  ConstView out;
  ConstView lse;
  /// Like `lse`, if a loss depends on that too.
  std::optional<ConstView> lse_gradient = std::nullopt;
};

/// Each has the shape and type of its tensor, is aligned to 16 bytes, and is contiguous once its
/// dimensions before the last are put in some order.
struct AttentionGradients {
  View of_q;
  View of_k;
  View of_v;
  /// Like `lse`: each query's term of its sink's gradient, for the caller to sum.
  std::optional<View> of_sinks = std::nullopt;
};

/// `options` are those of the forward pass, but for the workspace. A `key_order` must not name a
/// token twice. A sequence's gradients depend on no other sequence, except that those of a page
/// which several share are added in the order of `block_table`.
SAMEBITS_API void attention_backward(const AttentionGradients& out, const ConstView& gradient,
                                     const AttentionPass& forward, Stream stream,
                                     const AttentionOptions& options = {});
SAMEBITS_API std::int64_t attention_backward_workspace_bytes(const AttentionPass& forward,
                                                             const AttentionOptions& options = {});

}  // namespace samebits
