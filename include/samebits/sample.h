#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "samebits/indices.h"
#include "samebits/view.h"

namespace samebits {

/// Each setting is one number for all rows, or [rows] on the operation's device, in fp32 unless it
/// is `top_k`. A number out of range is refused, and on the CPU so is a row's. A GPU cannot do that
/// without a wait, so there the row is greedy and its log-probability is NaN.
///
/// The filters apply in the order `min_p`, `top_k`, `top_p`, each to what the last one kept. Tokens
/// with equal logits are kept or dropped together, and the most likely token is always kept.
struct SampleOptions {
  /// 0 is greedy.
  std::variant<double, ConstView> temperature = 1.0;
  /// Keeps the k most likely tokens. 0 and -1 keep all.
  std::variant<std::int64_t, IndexView> top_k = std::int64_t{0};
  /// Keeps the fewest of the most likely tokens whose share of the probability is at least this.
  std::variant<double, ConstView> top_p = 1.0;
  /// Keeps the tokens that are at least this times as likely as the most likely one.
  std::variant<double, ConstView> min_p = 0.0;
};

/// Where `sample` writes. Each has an element for each row, on the operation's device.
struct Samples {
  std::span<std::int64_t> tokens;
  /// `log_softmax(logits / temperature)` at the token, in fp32, before any filter. For a greedy row
  /// the temperature counts as 1.
  std::span<float> logprobs;
  /// How many logits of the row are at least the token's. It may be empty, if it is not wanted.
  std::span<std::int64_t> ranks = {};
};

/// Draws a token from each row of `logits`, [rows, vocabulary] in bf16, fp16 or fp32, with any
/// strides. A token depends only on its row's logits, seed, position and settings. `seeds` and
/// `positions` are [rows].
///
/// A token whose logit is -infinity is masked, and is never drawn. A row that has a NaN or
/// +infinity, or that is all masked, has the log-probability NaN. Its token is the first of its
/// largest logits, where a NaN counts as masked.
SAMEBITS_API void sample(const Samples& out, const ConstView& logits, const IndexView& seeds,
                         const IndexView& positions, Stream stream,
                         const SampleOptions& options = {});

}  // namespace samebits
