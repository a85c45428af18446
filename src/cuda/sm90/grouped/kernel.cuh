// The Hopper GEMM, with the schedules, loaders and epilogue of a mixture of experts.
#pragma once

#include "cuda/sm90/gemm/fp8_chain.cuh"
#include "cuda/sm90/gemm/plain_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"
#include "cuda/sm90/grouped/epilogue.cuh"
#include "cuda/sm90/grouped/loader.cuh"

namespace samebits::gpu {

// See DensePolicy.
struct GroupedPolicy : DensePolicy {
  using Params = GroupedParams;
  static constexpr bool kIsGrouped = true;

  static constexpr std::span<const int> widths(OperandFormat format, bool) {
    return grouped_widths_of(format);
  }
};

template <bool kIsGated>
struct RowGroupPolicy : GroupedPolicy {
  using Schedule = RowGroupSchedule<kIsGated>;
  template <class Config>
  using LoaderOf = RowGroupLoader<Config>;
  template <class Config>
  using EpilogueOf = RowGroupEpilogue<Config>;
  static constexpr bool kMayGather = true;
  static constexpr bool kGates = kIsGated;
};

struct DepthGroupPolicy : GroupedPolicy {
  using Schedule = DepthGroupSchedule;
  template <class Config>
  using LoaderOf = DepthGroupLoader<Config>;
};

template <class Half>
const void* grouped_kernel(const TileTraits& tile, bool gates) {
  using enum OperandFormat;
  using Rows = RowGroupPolicy<false>;
  const int width = tile.width;
  if (gates) return kernel_of_width<kPlain, Half, Half, Major::kK, RowGroupPolicy<true>>(width);
  if (tile.format == kFp8) return kernel_of_width<kFp8, Half, Half, Major::kK, Rows>(width);
  if (tile.major == Major::kK) return kernel_of_width<kPlain, Half, Half, Major::kK, Rows>(width);
  if (tile.major == Major::kN) return kernel_of_width<kPlain, Half, Half, Major::kN, Rows>(width);
  return kernel_of_width<kPlain, Half, Half, Major::kMN, DepthGroupPolicy>(width);
}

}  // namespace samebits::gpu
