// The scans of the gated delta rule. A block takes some columns of one head of one sequence. Four
// warps keep them in registers and do nothing but the steps, while others feed them.
#include "cuda/linear_attention/feeder.cuh"
#include "cuda/linear_attention/launch.h"
#include "cuda/linear_attention/state.cuh"

namespace samebits::gpu::linear_attention {
namespace {

using arith::ForwardScan;

// With more sequences than this, a block takes several. A packed row may list thousands of empty
// ones.
constexpr int kMostSequences = 256;

// More columns in a lane spread the cost of reading q and k. With few sequences, a block has a
// multiprocessor to itself. Its longer chunks then give each scheduler one feeder, and fewer
// columns may keep more multiprocessors busy. Decode only moves states, so it wants many in flight.
using WideShape = Shape<4, 8, 2>;
using LoneWideShape = Shape<4, 16, 1>;
using LoneNarrowShape = Shape<2, 16, 1>;
using DecodeShape = Shape<4, 4, 3>;

// Loops that are unrolled further than these outgrow the instruction cache.
template <class Kind, class Shape>
SAMEBITS_DEVICE void take_steps(State<Shape>& state, StagedToken<Kind, Shape>* staged, int count) {
  if constexpr (Shape::kBlocks == 1) {  // no other warp would fill the time of a read
    HeldToken<Kind, Shape> token(staged);
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const HeldToken<Kind, Shape> next(staged + lesser(i + 1, count - 1));
      Kind::step(state, token);
      token = next;
    }
  } else {
    constexpr int kUnrolled = Shape::kBlocks == 2 ? 2 : 1;
#pragma unroll kUnrolled
    for (int i = 0; i < count; ++i) Kind::step(state, Token<Kind, Shape>{staged + i});
  }
}

// ForwardScan::step, in another order: the last token's output and this one's decay fill the time
// of the shuffles.
SAMEBITS_DEVICE void take_steps(State<LoneNarrowShape>& state,
                                StagedToken<ForwardScan, LoneNarrowShape>* staged, int count) {
  using Staged = Token<ForwardScan, LoneNarrowShape>;
  struct Operands {
    ChainShare k;
    Staged::Columns written;
    arith::DeltaFactors factors;
  };
  const auto read = [&](int i) {
    const Staged token{staged + lesser(i, count - 1)};
    return Operands{token.inner(0), token.outer(0), token.factors()};
  };
  Operands now = read(0);
  auto recalled = state.chains(now.k);
  ChainShare q;
  const auto advance = [&](int i, bool emits) {
    const Operands next = read(i + 1);
    const auto total = state.total(recalled);
    const auto output = emits ? state.chains(q) : total;
    state.scale(now.factors.decay);
    q = Staged{staged + i}.inner(1);
    if (emits) Staged{staged + i - 1}.emit(0, output);
    state.add(now.k, arith::correction(total, now.written, now.factors.erase));
    now = next;
    recalled = state.chains(now.k);
  };
  advance(0, false);
#pragma unroll 2
  for (int i = 1; i < count; ++i) advance(i, true);
  Staged{staged + count - 1}.emit(0, state.chains(q));
}

template <class Kind, class Shape>
SAMEBITS_DEVICE void scan_sequence(const ScanProblem<Kind>& p, const Walk<Kind, Shape>& walk,
                                   int sequence,
                                   StagedToken<Kind, Shape> (*stages)[Shape::kTokens]) {
  constexpr bool kHasAnchors = !Kind::kEmitsChains;
  State<Shape> state(walk.first_column, p.inner_size, p.outer_size);
  state.load(p.initial, p.sequences.first_slot(sequence), walk.head);
  meet();
  for (int step = 0; step < walk.chunks(); ++step) {
    const RowRange chunk = walk.chunk(step);
    const int anchor = anchor_slot(walk.range, chunk.first);
    if (kHasAnchors && !Kind::kIsReversed) state.store(p.anchors, anchor, walk.head);
    take_steps(state, stages[step & 1], chunk.size());
    if (kHasAnchors && Kind::kIsReversed) state.store(p.anchors, anchor, walk.head);
    meet();
  }
  state.store(p.final, p.sequences.slot(sequence), walk.head);
}

// `block` is one of `blocks` that share the problem.
template <class Shape, class Kind>
SAMEBITS_DEVICE void scan(const ScanProblem<Kind>& p, int block, int blocks) {
  extern __shared__ __align__(16) std::byte memory[];
  auto* stages = reinterpret_cast<StagedToken<Kind, Shape>(*)[Shape::kTokens]>(memory);
  const int slices = ceil_div(p.outer_size, Shape::kColumns);
  const int per_sequence = p.heads * slices;
  const int head = block % per_sequence / slices;
  const int first_column = block % slices * Shape::kColumns;
  const auto for_each_sequence = [&](auto visit) {
#pragma unroll 1
    for (int i = block / per_sequence; i < p.sequences.count(); i += blocks / per_sequence) {
      Walk<Kind, Shape> walk{p.sequences.range(i), head, first_column};
      // Or addresses would be worked out ahead of this loop, and kept in registers throughout.
      asm volatile("" : "+r"(walk.head), "+r"(walk.first_column));
      if (p.has_work(walk.range)) visit(walk, i);
    }
  };
  overlap_with_neighbours();
  if (uniform(threadIdx.x / 32) < kScanWarps) {
    for_each_sequence([&](const auto& walk, int i) { scan_sequence(p, walk, i, stages); });
    return;
  }
  with_float(p.outers[0].dtype, [&]<class T>(T) {
    for_each_sequence([&](const auto& walk, int) { Feeder<Kind, Shape, T>(p, walk).run(stages); });
  });
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    forward_scan(const __grid_constant__ ScanProblem<ForwardScan> p) {
  scan<Shape>(p, blockIdx.x, gridDim.x);
}

// Together they fill the GPU, even for one sequence.
template <class Shape, class Pair>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    backward_scans(const __grid_constant__ Pair pair) {
  const int half = gridDim.x / 2;
  if (blockIdx.x < half) {
    scan<Shape>(pair.first, blockIdx.x, half);
  } else {
    scan<Shape>(pair.second, blockIdx.x - half, half);
  }
}

template <class Shape, class Kind>
Launch launch_of(const void* kernel, const ScanProblem<Kind>& p) {
  const std::int64_t sequences = lesser(p.sequences.count(), kMostSequences);
  return {.kernel = kernel,
          .blocks = sequences * p.heads * ceil_div(p.outer_size, Shape::kColumns),
          .threads = Shape::kThreads,
          .shared_bytes = 2 * Shape::kTokens * sizeof(StagedToken<Kind, Shape>)};
}

template <class Shape>
Launch forward_launch(const ScanProblem<ForwardScan>& p) {
  return launch_of<Shape>(reinterpret_cast<const void*>(forward_scan<Shape>), p);
}

template <class Shape, class Pair>
Launch backward_launch(const Pair& pair) {
  const auto* kernel = reinterpret_cast<const void*>(backward_scans<Shape, Pair>);
  Launch launch = launch_of<Shape>(kernel, pair.first);
  launch.blocks *= 2;
  launch.shared_bytes =
      greater(launch.shared_bytes, launch_of<Shape>(kernel, pair.second).shared_bytes);
  return launch;
}

template <class Pair>
void run_pair(const Gpu& gpu, const Pair& pair, Stream stream) {
  const Launch lone = backward_launch<LoneWideShape>(pair);
  const bool fits = lone.blocks <= gpu.multiprocessors && lone.shared_bytes <= gpu.shared_memory;
  const Launch launch = fits ? lone : backward_launch<WideShape>(pair);
  launch_kernel(gpu, "gated_delta_rule_backward", launch, stream, pair);
}

}  // namespace

void run(const Gpu& gpu, const ScanProblem<ForwardScan>& scan, Stream stream) {
  const int sequences = lesser(scan.sequences.count(), kMostSequences);
  Launch launch = forward_launch<LoneNarrowShape>(scan);
  if (scan.sequences.tokens() <= sequences * DecodeShape::kTokens) {
    launch = forward_launch<DecodeShape>(scan);
    // Long blocks that started early would crowd onto the multiprocessors that came free first.
    launch.overlaps_previous = gpu.is_hopper();
  } else if (launch.blocks > gpu.multiprocessors) {
    launch = forward_launch<WideShape>(scan);
  }
  launch_kernel(gpu, "gated_delta_rule", launch, stream, scan);
}

void run(const Gpu& gpu, const CorrectionScans& scans, Stream stream) {
  run_pair(gpu, scans, stream);
}

void run(const Gpu& gpu, const TransposedScans& scans, Stream stream) {
  run_pair(gpu, scans, stream);
}

}  // namespace samebits::gpu::linear_attention
