#pragma once

#include <optional>

#include "samebits/indices.h"
#include "samebits/view.h"

namespace samebits {

struct RopeOptions {
  /// What the cosines and sines are multiplied by, as YaRN does. Rounded to fp32.
  double factor = 1;
};

/// Rotary position embedding of queries and keys, [batch, tokens, heads, dim], in one kernel.
/// With n frequencies, values i and i + n of a head turn by position * frequencies[i] radians, and
/// those from 2 * n on are copied.
///
/// q and k are of one type, bf16, fp16 or fp32, with any strides, and may differ in their heads.
/// `positions` is [batch, tokens], and `frequencies` is up to dim / 2 values in fp32. Each output
/// has its input's shape, and must not overlap an input.
SAMEBITS_API void rope(const View& q_out, const View& k_out, const ConstView& q, const ConstView& k,
                       const IndexView& positions, const ConstView& frequencies, Stream stream,
                       const RopeOptions& options = {});

/// Keys and values in pages, [pages, page size, heads, dim], as `attention` reads them.
struct PagedCache {
  View keys;
  View values;
};

struct RopeAndCacheOptions {
  /// [dim], of q's type. With both, each head of q and k first goes through `rms_norm`, and dim is
  /// a multiple of 8 up to 256. The frequencies are then a multiple of 4.
  std::optional<ConstView> q_weight = std::nullopt;
  std::optional<ConstView> k_weight = std::nullopt;
  double eps = 1e-6;
  /// As for `rope`. Without them, nothing turns.
  std::optional<ConstView> frequencies = std::nullopt;
  double factor = 1;
  /// As for `rms_norm`.
  bool zero_centered = false;
};

/// What a serving engine does between its projections and attention, in one kernel: the heads'
/// norms, `rope`, and the write to the cache. It has the bits of those steps done apart.
///
/// The arguments are those of `rope`, and v has k's shape. A token's k and v go to the place
/// `slot % page size` of page `slot / page size`, where `slots` is [batch, tokens]. A token with a
/// negative slot is padding, and is not stored. The CPU refuses a slot past the end of the cache,
/// and a GPU stores nothing for it.
SAMEBITS_API void rope_and_cache(const View& q_out, const PagedCache& cache, const ConstView& q,
                                 const ConstView& k, const ConstView& v, const IndexView& positions,
                                 const IndexView& slots, Stream stream,
                                 const RopeAndCacheOptions& options = {});

}  // namespace samebits
