#include "cuda/sm90/attention/backward/launch.h"

#include "cuda/attention/backward/prepare.h"
#include "cuda/common/tensor_map.h"
#include "cuda/sm90/attention/launch.h"

namespace samebits::gpu::attention::backward {
namespace {

CUtensorMap map_vectors(const Work& work) {
  const AttentionProblem& p = work.problem.forward;
  const int size = padded_head_size(p);
  const std::int64_t per_head = std::int64_t{work.rows_per_head()} * size;
  const TmaTensor<4> vectors{work.scratch.vectors,
                             size_of(p.dtype),
                             {Axis{size, 1}, Axis{work.rows_per_head(), size},
                              Axis{p.kv_heads, per_head}, Axis{2, p.kv_heads * per_head}}};
  return vectors.map(kOp, kPanelColumns, kBlockRows);
}

}  // namespace

void launch(const Gpu& gpu, const Work& work, Stream stream) {
  const AttentionProblem& p = work.problem.forward;
  const Params params{work, map_keys(p), map_vectors(work)};
  for (const Side side : {kKeys, kQueries}) {
    const Kernel kernel = main_kernel(p, side);
    launch_kernel(gpu, kOp,
                  {.kernel = kernel.function,
                   .blocks = gpu.multiprocessors,
                   .threads = kThreads,
                   .shared_bytes = kernel.shared_bytes,
                   .overlaps_previous = side == kQueries},
                  stream, params);
  }
}

}  // namespace samebits::gpu::attention::backward
