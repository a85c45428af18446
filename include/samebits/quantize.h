#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <variant>

#include "samebits/view.h"

namespace samebits {

/// Which values of [..., M, K] share a scale. One that is computed is max(amax / 448, 1e-8).
enum class Scheme : std::uint8_t {
  kToken,   ///< A row. The scales are [..., M, 1].
  kStatic,  ///< All, and the caller gives the scale: it is read, not written.
  kTensor,  ///< All. As with kStatic, the scale may have any shape that has one element.
  kGroup,   ///< 128 of a row: [..., M, ceil(K / 128)].
  kBlock,   ///< 128 x 128 of a matrix: [..., ceil(M / 128), ceil(K / 128)].
  kMxfp8,   ///< 32 of a row: [..., M, ceil(K / 32)], each amax / 448 rounded up to a power of two.
};

/// "token", "static", "tensor", "group", "block" or "mxfp8".
SAMEBITS_API std::string_view to_string(Scheme scheme);

/// The shape of the scales of a tensor that has `shape`.
SAMEBITS_API Dims scale_shape(const Dims& shape, Scheme scheme);

constexpr DType scale_dtype(Scheme scheme) {
  return scheme == Scheme::kMxfp8 ? DType::kFloat8E8M0 : DType::kFloat32;
}

/// e4m3 values, and the scales that multiply them.
template <class Void>
struct BasicQuantizedView {
  BasicView<Void> data;
  BasicView<Void> scale;
  Scheme scheme = Scheme::kToken;

  /// A QuantizedView converts to a ConstQuantizedView.
  template <class Other, class = std::enable_if_t<std::is_const_v<Other>>>
  operator BasicQuantizedView<Other>() const {
    return {data, scale, scheme};
  }

  /// The `length` entries of dimension `dim` from `start` on, with their scales. Throws if that
  /// would cut a group or a block in two.
  SAMEBITS_API BasicQuantizedView narrow(int dim, std::int64_t start, std::int64_t length) const;
};

using QuantizedView = BasicQuantizedView<void>;
using ConstQuantizedView = BasicQuantizedView<const void>;

/// An operand of a product, in the pairs that `linear` takes.
using Operand = std::variant<ConstView, ConstQuantizedView>;

/// Quantizes bf16, fp16 or fp32 `x`. A NaN or infinity spoils only the values that share its scale.
SAMEBITS_API void quantize(const QuantizedView& out, const ConstView& x, Stream stream);

/// out = data * scale, in bf16, fp16 or fp32. A finite MXFP8 value stays finite: it saturates.
SAMEBITS_API void dequantize(const View& out, const ConstQuantizedView& x, Stream stream);

}  // namespace samebits
