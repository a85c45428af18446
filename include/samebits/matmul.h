#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits {

inline constexpr std::int64_t kMaxShards = 4096;

struct LinearOptions {
  /// [N]. It joins the first shard before that is rounded.
  std::optional<ConstView> bias = std::nullopt;
  /// K is cut into this many equal slices. Each is summed alone and rounded to the output's type,
  /// and the slices are joined by the tree, exactly as ranks that held them would join them.
  std::int64_t shards = 1;
  /// For a quantized weight: `linear_workspace_bytes` on the device, aligned to 16 bytes, that
  /// nothing else uses until the product has finished.
  std::span<std::byte> workspace = {};
};

/// out[..., N] = x[..., K] @ weight[N, K]^T + bias.
///
/// Every tensor is bf16, fp16 or fp32, and `x` and `weight` are of one type. Any strides and
/// alignment give the same bits. `out` must not overlap an input.
SAMEBITS_API void linear(const View& out, const ConstView& x, const ConstView& weight,
                         Stream stream, const LinearOptions& options = {});

/// The same of quantized operands: both MXFP8, or neither. A plain `x` is first quantized, to
/// MXFP8 if the weight is, and otherwise by groups.
///
/// MXFP8 gives the bits of its operands dequantized to bf16. With group or block scales, each shard
/// has to be a multiple of 128 long. FP8 needs the CPU or a Hopper GPU.
SAMEBITS_API void linear(const View& out, const ConstQuantizedView& x,
                         const ConstQuantizedView& weight, Stream stream,
                         const LinearOptions& options = {});
SAMEBITS_API void linear(const View& out, const ConstView& x, const ConstQuantizedView& weight,
                         Stream stream, const LinearOptions& options = {});

/// The size of LinearOptions::workspace for these operands. It may be 0.
SAMEBITS_API std::int64_t linear_workspace_bytes(const ConstQuantizedView& x,
                                                 const ConstQuantizedView& weight);
SAMEBITS_API std::int64_t linear_workspace_bytes(const ConstView& x,
                                                 const ConstQuantizedView& weight);

struct MatmulOptions {
  /// Broadcast to the output's shape. Like a bias it joins the first shard, as
  /// fma(alpha, chain, beta * addend). With none, or if beta is 0, that is fma(alpha, chain, 0).
  std::optional<ConstView> addend = std::nullopt;
  double alpha = 1;  ///< Rounded to fp32, and so is beta.
  double beta = 1;
  /// As for `linear`.
  std::int64_t shards = 1;
};

/// The shape of a @ b, by NumPy's rules: leading dimensions broadcast, and either may be a vector.
SAMEBITS_API Dims matmul_shape(const Dims& a, const Dims& b);

/// out = a @ b, with the types that `linear` takes and its bits. A whole batch is one kernel.
SAMEBITS_API void matmul(const View& out, const ConstView& a, const ConstView& b, Stream stream,
                         const MatmulOptions& options = {});

/// The `shards` that each of `world_size` ranks passes to `linear` for its slice of a layer that
/// has `shards` over all of `k`. Throws if that world would change the order of the sum.
SAMEBITS_API std::int64_t shards_per_rank(std::int64_t k, std::int64_t shards, int world_size);

}  // namespace samebits
