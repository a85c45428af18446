// The host's side of the Hopper GEMM kernels. Each launcher expects its GPU to be current.
#pragma once

#include <compare>
#include <optional>
#include <tuple>

#include "core/dispatch.h"
#include "core/grouped_problem.h"
#include "core/row_problem.h"
#include "cuda/common/runtime.h"
#include "cuda/sm90/gemm/plan.h"

namespace samebits::gpu {

// What a problem's types, strides and alignment allow the wgmma kernel.
struct WgmmaFit {
  std::optional<Major> major;  // how the operands lie, if the kernel can take the problem at all
  bool can_stage = false;      // TMA can write the output
  bool can_swap = false;
  Scaling scaling = Scaling::kAtEnd;

  friend auto operator<=>(const WgmmaFit&, const WgmmaFit&) = default;
};
WgmmaFit wgmma_fit(const Gpu& gpu, const GemmProblem& problem);

// All that a choice of plan looks at.
inline auto plan_key(const Gpu& gpu, const GemmProblem& p) {
  return std::tuple(p.m, p.n, p.k, p.shards, p.batch.count, p.format, p.x.dtype, p.out.dtype,
                    gpu.index, wgmma_fit(gpu, p));
}

// Fills in Gpu::resident_clusters.
void measure_clusters(Gpu& gpu);

// Runs `prepare`, so that it writes the problem's x as the plan wants it.
void prepare_x(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, const GemmPlan& plan,
               Stream stream);

void launch_wgmma(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream);
void launch_strided_fp8(const Gpu& gpu, const GemmProblem& problem, Stream stream);
void launch_strided_fp8(const Gpu& gpu, const GroupedProblem& problem, Stream stream);

// The rest is the parts of launch_wgmma, for a kernel with another schedule or epilogue.

// Which of the compiled kernels a plan needs.
struct WgmmaVariant {
  DType half;  // see wgmma_kernel
  TileTraits tile;
};
WgmmaVariant variant_of(const GemmProblem& problem, const GemmPlan& plan);

// Calls body<kFormat, Half>() for the variant.
template <class Body>
const void* with_variant(const WgmmaVariant& variant, Body body) {
  return with_half(variant.half, [&]<class Half>(Half) {
    using enum OperandFormat;
    const OperandFormat format = variant.tile.format;
    if (format == kPlain) return body.template operator()<kPlain, Half>();
    if (format == kFp8) return body.template operator()<kFp8, Half>();
    return format == kMxfp8Rows ? body.template operator()<kMxfp8Rows, Half>()
                                : body.template operator()<kMxfp8Columns, Half>();
  });
}

// Fills in `params`, and returns the launch of `kernel`. The tiles are those of `tiled`, and
// `stored` has the rows that TMA may write. For launch_wgmma all three are one problem.
Launch configure_wgmma(const void* kernel, WgmmaParams& params, const GemmProblem& problem,
                       const GemmProblem& tiled, const GemmProblem& stored, const GemmPlan& plan);

}  // namespace samebits::gpu
