// The Hopper GEMM, with the schedule and the epilogue that sum over ranks.
#pragma once

#include "cuda/fused/peer_epilogue.cuh"
#include "cuda/sm90/gemm/fp8_chain.cuh"
#include "cuda/sm90/gemm/plain_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"
#include "cuda/sm90/gemm/widening_chain.cuh"
#include "cuda/sm90/gemm/widening_loader.cuh"

namespace samebits::gpu {

// See DensePolicy.
struct PeerPolicy : DensePolicy {
  using Params = PeerParams;
  using Schedule = PeerSchedule;
  template <class Config>
  using EpilogueOf = PeerEpilogue<Config>;
  static constexpr bool kDefersTiles = true;

  static constexpr std::span<const int> widths(OperandFormat format, bool float_out) {
    return peer_widths_of(format, float_out);
  }
};

template <OperandFormat kFormat, class Half>
const void* peer_kernel(int width, bool float_out) {
  return float_out ? kernel_of_width<kFormat, Half, float, Major::kK, PeerPolicy>(width)
                   : kernel_of_width<kFormat, Half, Half, Major::kK, PeerPolicy>(width);
}

}  // namespace samebits::gpu
