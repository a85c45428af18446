#include "cuda/attention/backward/prepare.h"

#include "core/fail.h"

namespace samebits::gpu::attention::backward {
namespace {

// Divides a workspace, or with no memory only measures it.
class Layout {
 public:
  Layout(const AttentionProblem& p, std::byte* memory) : memory_(memory) {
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
    take(vectors, 2 * rows * padded_head_size(p));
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

}  // namespace

std::int64_t workspace_bytes(const AttentionProblem& problem) {
  return Layout(problem, nullptr).bytes;
}

Work prepare(const Gpu& gpu, const AttentionGradientProblem& problem, int held_rows,
             std::byte* workspace, Stream stream) {
  const AttentionProblem& p = problem.forward;
  const Layout layout(p, workspace);
  const Work work{problem, layout.scratch, held_rows};
  check(cudaMemsetAsync(workspace, 0, layout.cleared_bytes, native(stream)), kOp);
  launch_kernel(
      gpu, kOp,
      {.kernel = ordering_kernel(), .blocks = p.sequences() + 1, .threads = kOrderThreads}, stream,
      work);
  const std::int64_t warps =
      p.tokens() * ceil_div(std::int64_t{p.heads()} * padded_head_size(p), kArrangeWarpValues);
  launch_kernel(gpu, kOp,
                {.kernel = arranging_kernel(p),
                 .blocks = ceil_div(warps, kArrangeWarps),
                 .threads = kArrangeWarps * 32},
                stream, work);
  return work;
}

}  // namespace samebits::gpu::attention::backward
