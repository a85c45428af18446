#include "cuda/sm90/attention/backward/launch.h"

#include "core/fail.h"
#include "cuda/common/tensor_map.h"
#include "cuda/sm90/attention/backward/params.h"
#include "cuda/sm90/attention/launch.h"

namespace samebits::gpu::attention::backward {
namespace {

constexpr std::string_view kOp = "attention_backward";

// Divides a workspace, or with no memory only measures it.
class Layout {
 public:
  Layout(const Gpu& gpu, const AttentionProblem& p, std::byte* memory) : memory_(memory) {
    require_hopper(gpu);
    const std::int64_t pages = p.is_paged ? p.pages : 0;
    const std::int64_t entries =
        pages == 0 ? 0 : std::int64_t{p.batch} * (p.slots / greater(p.page_size, 1));
    if (entries > AttentionProblem::kLargestCount) {
      fail(kOp, "block_table has {} entries; split the call", entries);
    }
    const std::int64_t rows = std::int64_t{p.tokens()} * p.heads();
    take(scratch.tickets, kSides);
    take(scratch.uses.first, pages);
    take(scratch.uses.turns, pages * p.page_size * p.kv_heads);
    cleared_bytes = bytes;
    take(scratch.uses.next, entries);
    take(scratch.first_tiles, kSides * (std::int64_t{p.sequences()} + 1));
    take(scratch.counts, p.sequences());
    take(scratch.places, p.tokens());
    take(scratch.rows, rows);
    std::uint16_t* vectors = nullptr;
    take(vectors, 2 * rows * p.head_size);
    scratch.vectors = vectors;
  }

  Scratch scratch{};
  std::int64_t cleared_bytes = 0;
  std::int64_t bytes = 0;

 private:
  // The start is aligned to 16 bytes, and usually to far more, which TMA is faster with.
  template <class T>
  void take(T*& pointer, std::int64_t count) {
    if (memory_ != nullptr) pointer = reinterpret_cast<T*>(memory_ + bytes);
    bytes += round_up(count * std::int64_t{sizeof(T)}, 256);
  }

  std::byte* memory_;
};

CUtensorMap map_vectors(const Params& params) {
  const AttentionProblem& p = params.problem.forward;
  const std::int64_t per_head = std::int64_t{params.rows_per_head()} * p.head_size;
  const TmaTensor<4> vectors{params.scratch.vectors,
                             size_of(p.dtype),
                             {Axis{p.head_size, 1}, Axis{params.rows_per_head(), p.head_size},
                              Axis{p.kv_heads, per_head}, Axis{2, p.kv_heads * per_head}}};
  return vectors.map(kOp, kPanelColumns, kBlockRows);
}

}  // namespace

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem) {
  return Layout(gpu, problem, nullptr).bytes;
}

void run(const Gpu& gpu, const AttentionGradientProblem& problem, std::byte* workspace,
         Stream stream) {
  const AttentionProblem& p = problem.forward;
  const Layout layout(gpu, p, workspace);
  Params params{
      .maps = map_keys(p), .vector_map = {}, .problem = problem, .scratch = layout.scratch};
  params.vector_map = map_vectors(params);
  check(cudaMemsetAsync(workspace, 0, layout.cleared_bytes, native(stream)), kOp);
  launch_kernel(
      gpu, kOp,
      {.kernel = ordering_kernel(), .blocks = p.sequences() + 1, .threads = kOrderThreads}, stream,
      params);
  const std::int64_t warps =
      p.tokens() * ceil_div(std::int64_t{p.heads()} * p.head_size, kArrangeWarpValues);
  launch_kernel(gpu, kOp,
                {.kernel = arranging_kernel(p),
                 .blocks = ceil_div(warps, kArrangeWarps),
                 .threads = kArrangeWarps * 32},
                stream, params);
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
