#include "cuda/fused/peer_launch.h"

#include <algorithm>

#include "cuda/fused/peer_params.h"
#include "cuda/sm90/gemm/launch.h"

namespace samebits::gpu {

void launch_peer_gemm(const Gpu& gpu, const HeapHandle& heap, const Request& request,
                      const SummedProduct& product, const GemmPlan& plan, Stream stream) {
  GemmProblem problem = product.gemm;
  if (heap.rank != 0) problem.addend.data = nullptr;  // its type still chooses the kernel
  PeerParams params{};
  params.heap = heap;
  params.request = request;
  params.tiles_per_round = plan.tiles_per_round;
  params.rows_per_rank = static_cast<int>(product.rows_per_rank);
  params.sends_to_all = product.has_all && plan.tiles_per_round == 1;
  const std::int64_t first = params.sends_to_all ? 0 : heap.rank * product.rows_per_rank;
  const std::int64_t end =
      params.sends_to_all ? problem.m : std::min(first + product.rows_per_rank, problem.m);
  params.first_stored = static_cast<int>(first);
  params.end_stored = static_cast<int>(std::max(first, end));
  params.result = product.out.data;
  params.result_size = product.out.count();
  params.padding_start =
      product.has_all ? params.result_size : std::max<std::int64_t>(end - first, 0) * problem.n;
  // The kernel counts rows from the product's first, even if only this rank's are there.
  if (!product.has_all) {
    const auto origin = reinterpret_cast<std::uintptr_t>(problem.out.data) -
                        first * problem.n * size_of(problem.out.dtype);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any allocation
    problem.out.data = reinterpret_cast<void*>(origin);
  }
  GemmProblem stored = problem;
  stored.m = end;
  const WgmmaVariant variant = variant_of(problem, plan);
  const void* kernel = with_variant(variant, [&]<OperandFormat kFormat, class Half>() {
    return peer_kernel<kFormat, Half>(variant.tile.width, variant.tile.out_bytes == 4);
  });
  const Launch launch = configure_wgmma(kernel, params, problem,
                                        tiled_part(product, plan.tiles_per_round), stored, plan);
  launch_kernel(gpu, "matmul", launch, stream, params);
}

}  // namespace samebits::gpu
