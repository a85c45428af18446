#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "samebits/indices.h"
#include "samebits/view.h"

namespace samebits {

/// Every index is on the operation's device. The CPU refuses one that is out of range. A GPU cannot
/// without a wait, so there the queries that depend on it give NaN, or anything if `cu_seqlens_q`
/// runs backward. No memory outside the tensors is touched.
struct AttentionOptions {
  /// A row's last query lines up with its last key, and each query sees the keys up to its own.
  bool causal = true;
  /// What the scores are multiplied by, at least 0. By default, 1 / sqrt(head size).
  std::optional<double> scale = std::nullopt;

  /// [batch]. A row's real keys are [key_start, key_end) of its slots; by default all of them.
  std::optional<IndexView> key_start = std::nullopt;
  std::optional<IndexView> key_end = std::nullopt;
  /// [batch + 1], rising from 0. With the first, q and out are [tokens, heads, dim], and a row has
  /// the tokens between two neighbouring values; those that are left over give zeros. The second
  /// says the same of k and v, or beside a `block_table` only gives each row's number of slots.
  std::optional<IndexView> cu_seqlens_q = std::nullopt;
  std::optional<IndexView> cu_seqlens_k = std::nullopt;
  /// [batch, pages]. k and v are [pages, page size, heads, dim], and a row's slots are those of the
  /// pages that it lists. Entries that hold no real key are not read, and nor are those that lie
  /// before every causal query's window.
  std::optional<IndexView> block_table = std::nullopt;

  /// These two express a mask with holes, and need tensors that are neither packed nor paged.
  /// [batch, slots]: the token of k and v that each of a row's slots stands for.
  std::optional<IndexView> key_order = std::nullopt;
  /// [batch, queries]: how many of its row's real keys each query sees, in place of `causal`. For
  /// packed queries it is [1, tokens].
  std::optional<IndexView> keys_seen = std::nullopt;

  /// `attention_workspace_bytes` on the device, aligned to 16 bytes, that nothing else uses until
  /// the call has finished.
  std::span<std::byte> workspace = {};

  /// A query sees only the last `window` of the keys that it would see: its own, and `window` - 1
  /// before it. It needs `causal` or `keys_seen`.
  std::optional<std::int64_t> window = std::nullopt;
  /// [batch]. How many real keys a cache has dropped from the front of each row. No query sees
  /// them, but with their number the others keep the bits that they would have in a whole row.
  std::optional<IndexView> keys_dropped = std::nullopt;
  /// The softmax takes softcap * tanh(scale * score / softcap).
  std::optional<double> softcap = std::nullopt;
  /// [heads], contiguous fp32. Each joins the softmax of its head's queries as it is, like a key
  /// whose value is zero.
  std::optional<ConstView> sinks = std::nullopt;
};

/// out = softmax(scale * q k^T) v. A query's bits depend on itself and on the keys and values that
/// it sees, in their order, and on nothing else. One that sees none gives zeros.
///
/// All four are [batch, heads, tokens, dim] unless the options say otherwise, of one type, bf16 or
/// fp16, and with any strides. dim is a multiple of 16, up to 256. k's heads divide q's, and each
/// serves a run of them. `out` must not overlap an input.
SAMEBITS_API void attention(const View& out, const ConstView& q, const ConstView& k,
                            const ConstView& v, Stream stream,
                            const AttentionOptions& options = {});

/// It also writes the logarithm of each query's sum of exp(scale * score), with the cap and the
/// sink if there are any, which the backward pass needs. `lse` is contiguous fp32:
/// [batch, tokens, heads], or [tokens, heads] if q is packed.
SAMEBITS_API void attention(const View& out, const View& lse, const ConstView& q,
                            const ConstView& k, const ConstView& v, Stream stream,
                            const AttentionOptions& options = {});

/// The size of AttentionOptions::workspace for these arguments. It is 0 on the CPU.
SAMEBITS_API std::int64_t attention_workspace_bytes(const ConstView& q, const ConstView& k,
                                                    const ConstView& v,
                                                    const AttentionOptions& options = {});

}  // namespace samebits
