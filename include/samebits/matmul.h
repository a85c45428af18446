#pragma once

#include <cstdint>
#include <optional>

#include "samebits/view.h"

namespace samebits {

inline constexpr std::int64_t kMaxShards = 4096;

struct LinearOptions {
  /// [N]. It joins the first shard before that is rounded.
  std::optional<ConstView> bias = std::nullopt;
  /// K is cut into this many equal slices. Each is summed alone and rounded to the output's type,
  /// and the slices are joined by the tree, exactly as ranks that held them would join them.
  std::int64_t shards = 1;
};

/// out[..., N] = x[..., K] @ weight[N, K]^T + bias.
///
/// `x` and `weight` are both bf16 or both fp16; `out` and the bias are bf16, fp16 or fp32. Any
/// strides and alignment give the same bits. `out` must not overlap an input.
SAMEBITS_API void linear(const View& out, const ConstView& x, const ConstView& weight,
                         Stream stream, const LinearOptions& options = {});

/// The `shards` that each of `world_size` ranks passes to `linear` for its slice of a layer that
/// has `shards` over all of `k`. Throws if that world would change the order of the sum.
SAMEBITS_API std::int64_t shards_per_rank(std::int64_t k, std::int64_t shards, int world_size);

}  // namespace samebits
