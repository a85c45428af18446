// What TMA can address, and its tensor maps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "core/fail.h"
#include "core/integer.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu {

// Leaves room in an int for a coordinate that overhangs, and for a count of tiles.
inline constexpr std::int64_t kLargestExtent = std::int64_t{1} << 30;

// In elements.
struct Axis {
  std::int64_t size;
  std::int64_t stride;
};

template <std::size_t kRank>
struct TmaTensor {
  const void* data;
  std::int64_t element_bytes;
  std::array<Axis, kRank> axes;

  bool is_addressable() const {
    const auto fits = [&](const Axis& axis) {
      return axis.size == 1 ||
             (axis.size <= kLargestExtent && axis.stride > 0 &&
              axis.stride * element_bytes % 16 == 0 && axis.stride < std::int64_t{1} << 39);
    };
    return is_aligned(data, 16) && (axes[0].stride == 1 || axes[0].size == 1) &&
           axes[0].size <= kLargestExtent && std::all_of(axes.begin() + 1, axes.end(), fits);
  }

  // Boxes are `rows` rows of `columns`, `layers` times over, swizzled over the length of a row.
  CUtensorMap map(std::string_view op, int columns, int rows, int layers = 1) const {
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        driver_function("cuTensorMapEncodeTiled"));
    std::array<cuuint64_t, kRank> sizes{};
    std::array<cuuint64_t, kRank> strides{};
    for (std::size_t i = 0; i < kRank; ++i) {
      sizes[i] = axes[i].size;
      strides[i] = axes[i].size == 1 ? 16 : axes[i].stride * element_bytes;
    }
    std::array<cuuint32_t, kRank> ones{};
    ones.fill(1);
    auto box = ones;
    box[0] = columns;
    box[1] = rows;
    box[2] = layers;
    const auto type =
        element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const std::int64_t row_bytes = columns * element_bytes;
    const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_32B;
    CUtensorMap map;
    const CUresult status =
        encode(&map, type, kRank, const_cast<void*>(data), sizes.data(), strides.data() + 1,
               box.data(), ones.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      fail(op, "the driver refused a tensor map, with error {}", static_cast<int>(status));
    }
    return map;
  }
};

}  // namespace samebits::gpu
