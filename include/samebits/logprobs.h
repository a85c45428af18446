#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "samebits/indices.h"
#include "samebits/view.h"

namespace samebits {

/// A token with this number has the log-probability 0, and that has no gradient.
inline constexpr std::int64_t kIgnoredToken = -100;

struct LogprobOptions {
  /// One number for all rows, or [rows] in fp32. As in `sample`, 0 counts as 1.
  std::variant<double, ConstView> temperature = 1.0;
};

/// What `logprobs` writes. Each is contiguous fp32.
struct Scores {
  /// [rows]. `log_softmax(logits / temperature)` at the token, with the bits that `sample` gives.
  View logprobs;
  /// [rows, 2]. What the backward pass needs of the whole row.
  View normalizers;
  /// [rows], in nats, if they are wanted.
  std::optional<View> entropies = std::nullopt;
};

/// Scores the given token of each row of `logits`, [rows, vocabulary] in bf16, fp16 or fp32. The
/// CPU refuses a token or a temperature that is out of range. A GPU cannot without a wait, so there
/// the row gives NaN.
SAMEBITS_API void logprobs(const Scores& out, const ConstView& logits, const IndexView& tokens,
                           Stream stream, const LogprobOptions& options = {});

/// Each is fp32, with any strides.
struct ScoreGradients {
  /// [rows].
  ConstView of_logprobs;
  /// [rows, 2], from the forward pass.
  ConstView normalizers;
  /// [rows] each: the forward pass's entropies and their gradients, or neither.
  std::optional<ConstView> entropies = std::nullopt;
  std::optional<ConstView> of_entropies = std::nullopt;
};

/// `logits` may be any run of the vocabulary's columns, from `first_token` on, so that no caller
/// has to hold them all. `of_logits` has their shape and any of the three types. It may be
/// `logits`.
SAMEBITS_API void logprobs_backward(const View& of_logits, const ScoreGradients& gradients,
                                    const ConstView& logits, const IndexView& tokens,
                                    std::int64_t first_token, Stream stream,
                                    const LogprobOptions& options = {});

}  // namespace samebits
