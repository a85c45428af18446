// The choice of a row kernel and of its team.
#include <bit>

#include "core/integer.h"
#include "cuda/rowwise/launch.h"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {
namespace {

using Producer = RowProblem::Producer;
using Sink = RowProblem::Sink;

bool is_softmax(const RowProblem& p) {
  return p.producer == Producer::kSoftmax || p.producer == Producer::kLogSoftmax;
}

bool is_rms_norm(const RowProblem& p) {
  return p.producer == Producer::kRmsNorm || p.producer == Producer::kAddRmsNorm;
}

bool computes_scale(const RowProblem& p, Scheme scheme) {
  return p.sink == Sink::kQuantize && p.scheme == scheme;
}

// Whether a value depends on all of its row. If not, blocks can take pieces of a row and never
// meet.
bool needs_whole_row(const RowProblem& p) {
  return is_softmax(p) || is_rms_norm(p) || p.producer == Producer::kAffineNorm ||
         p.sink == Sink::kMean || computes_scale(p, Scheme::kToken) ||
         computes_scale(p, Scheme::kTensor);
}

template <class Void>
bool is_dense(const RowOperand<Void>& operand) {
  return operand.data == nullptr || (operand.stride == 1 && is_aligned(operand.data, 16));
}

bool is_dense(const RowProblem& p) {
  for (int dim = 0; dim < p.rows.rank; ++dim) {
    for (int operand = 0; operand < RowProblem::kSummary; ++operand) {
      if (p.rows.strides[dim].of[operand] % kPackColumns != 0) return false;
    }
  }
  return p.width % kPackColumns == 0 && is_dense(p.x) && is_dense(p.second) && is_dense(p.weight) &&
         is_dense(p.bias) && is_dense(p.out) && is_dense(p.total);
}

TeamKind dense_team(const Gpu& gpu, const RowProblem& p) {
  constexpr int kWidestInOneBlock = kMaxRowThreads * kUsualPacks * kPackColumns;
  const bool fills_gpu = p.rows.count * Gpu::kLargestCluster > gpu.multiprocessors;
  const bool takes_many =
      is_softmax(p) && size_of(p.x.dtype) == 2 && fills_gpu && p.width > kWidestInOneBlock;
  return {takes_many ? kManyPacks : kUsualPacks, true, Reach::kOneSpan};
}

TeamKind general_team(const RowProblem& p) {
  return {is_softmax(p) || p.sink == Sink::kMean ? kUsualPacks : kFewPacks, false, Reach::kSpans};
}

const void* kernel_for(const RowProblem& p, TeamKind team) {
  if (is_softmax(p)) return softmax_kernel(p, team);
  if (is_rms_norm(p)) return norm_kernel(p, team);
  if (p.producer == Producer::kAffineNorm) return affine_norm_kernel(p, team);
  if (p.producer == Producer::kActivation || p.producer == Producer::kSoftcap ||
      p.producer == Producer::kAdd) {
    return activation_kernel(p, team);
  }
  return p.sink == Sink::kMean ? reduction_kernel(p, team) : conversion_kernel(p, team);
}

struct Layout {
  dim3 threads;
  TeamShape shape;
};

int largest_cluster(const Gpu& gpu) {
  int size = 1;
  while (size < Gpu::kLargestCluster && gpu.resident_clusters[2 * size] > 0) size *= 2;
  return size;
}

// In each of these, a row is `wanted` threads' worth of packs.
Layout several_rows_to_a_block(std::int64_t wanted) {
  constexpr int kThreads = 128;
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(wanted));
  return {{lanes, kThreads / lanes}, {}};
}

Layout independent_pieces(const Gpu& gpu, std::int64_t rows, std::int64_t wanted) {
  // Few rows are spread over more multiprocessors.
  int most = 256;
  while (most > kWarpSize && rows * ceil_div(wanted, most) < gpu.multiprocessors / 2) most /= 2;
  const std::int64_t blocks = ceil_div(wanted, most);
  return {static_cast<unsigned>(round_up(ceil_div(wanted, blocks), kWarpSize)),
          {.blocks = static_cast<int>(blocks)}};
}

Layout whole_rows(const Gpu& gpu, std::int64_t wanted) {
  // Blocks small enough that several share a multiprocessor hide one another's waiting.
  constexpr int kSmallBlock = kMaxRowThreads / 3;
  int blocks = 1;
  while (wanted > kMaxRowThreads && wanted > kSmallBlock * blocks && blocks < largest_cluster(gpu))
    blocks *= 2;
  const int most = lesser(kMaxRowThreads, kMaxTeamWarps * kWarpSize / blocks);
  const std::int64_t each = round_up(ceil_div(wanted, blocks), kWarpSize);
  return {static_cast<unsigned>(lesser(each, most)),
          {blocks, static_cast<int>(ceil_div(each, most)), blocks > 1}};
}

// Each block has some columns of all of a band's rows, so it alone has all that share a scale.
Layout bands(const Gpu& gpu, const RowProblem& p, int packs, std::int64_t wanted) {
  const int least_lanes = kGroupColumns / (packs * kPackColumns);
  const int rows = static_cast<int>(std::bit_ceil<std::uint64_t>(lesser(p.matrix_rows, kBandRows)));
  // Each block tells every other of each of its rows, so whole bands do better with fewer, larger
  // blocks.
  const bool is_crowded = needs_whole_row(p) && rows == kBandRows;
  const int most_blocks =
      lesser(largest_cluster(gpu), is_crowded ? Gpu::kPortableCluster : Gpu::kLargestCluster);
  int lanes = is_crowded ? kMaxRowThreads / rows : greater(least_lanes, kWarpSize / rows);
  while (needs_whole_row(p) && lanes < kWarpSize && rows * lanes < kMaxBandPartials &&
         lanes * most_blocks < wanted)
    lanes *= 2;
  TeamShape shape{.blocks = static_cast<int>(ceil_div(wanted, lanes)),
                  .bands = static_cast<int>(ceil_div(p.matrix_rows, kBandRows))};
  if (needs_whole_row(p)) {
    shape.spans = ceil_div(shape.blocks, most_blocks);
    shape.blocks = static_cast<int>(std::bit_ceil<unsigned>(lesser(shape.blocks, most_blocks)));
    shape.clustered = shape.blocks > 1;
  }
  return {{static_cast<unsigned>(lanes), static_cast<unsigned>(rows)}, shape};
}

Layout layout_of(const Gpu& gpu, const RowProblem& p, int packs) {
  const std::int64_t wanted = greater(ceil_div(p.width, packs * kPackColumns), kUsualPacks);
  if (p.matrix_rows != 0) return bands(gpu, p, packs, wanted);
  if (wanted <= kWarpSize) return several_rows_to_a_block(wanted);
  return needs_whole_row(p) ? whole_rows(gpu, wanted)
                            : independent_pieces(gpu, p.rows.count, wanted);
}

TeamKind choose_team(const Gpu& gpu, const RowProblem& p) {
  if (!is_dense(p)) return general_team(p);
  TeamKind team = dense_team(gpu, p);
  const auto [threads, shape] = layout_of(gpu, p, team.packs);
  const bool has_every_reach = is_rms_norm(p) && size_of(p.x.dtype) == 2;
  if (shape.spans > 1) {
    team.reach = Reach::kSpans;
    return has_every_reach && computes_scale(p, Scheme::kBlock) ? team : general_team(p);
  }
  if (has_every_reach && threads.y == 1 && shape.blocks == 1 && shape.bands == 0)
    team.reach = Reach::kOneBlock;
  return team;
}

Launch launch_of(const Gpu& gpu, const RowProblem& p, const void* kernel, const Layout& layout) {
  const auto& [threads, shape] = layout;
  const std::int64_t groups = shape.bands != 0 ? p.rows.count / p.matrix_rows * shape.bands
                                               : ceil_div(p.rows.count, threads.y);
  return {
      .kernel = kernel,
      .blocks = groups * shape.blocks,
      .threads = threads,
      .cluster = shape.clustered ? shape.blocks : 1,
      .shared_bytes = static_cast<int>(2 * sizeof(float) * threads.y * shape.partials(threads.x)),
      .overlaps_previous = gpu.is_hopper()};
}

void launch_rows(const Gpu& gpu, const RowProblem& p, Stream stream) {
  const TeamKind team = choose_team(gpu, p);
  Layout layout = layout_of(gpu, p, team.packs);
  layout.shape.backward = p.sink == Sink::kMeasure;
  launch_kernel(gpu, "rows", launch_of(gpu, p, kernel_for(p, team), layout), stream, p,
                layout.shape);
}

// Rows take different paths through these kernels, so even a narrow one has a block to itself.
template <class Problem>
void launch_logits(const Gpu& gpu, std::string_view op, const Problem& problem,
                   const void* (*kernel)(const RowProblem&, TeamKind), Stream stream) {
  const RowProblem& p = problem.logits;
  const auto layout_for = [&](TeamKind team) {
    return whole_rows(gpu, ceil_div(p.width, team.packs * kPackColumns));
  };
  TeamKind team{kUsualPacks, true, Reach::kOneSpan};
  if (!is_dense(p) || layout_for(team).shape.spans > 1) team = general_team(p);
  const Layout layout = layout_for(team);
  launch_kernel(gpu, op, launch_of(gpu, p, kernel(p, team), layout), stream, problem, layout.shape);
}

}  // namespace

void rows(const Gpu& gpu, const RowProblem& problem, Stream stream) {
  if (!computes_scale(problem, Scheme::kTensor)) return launch_rows(gpu, problem, stream);
  // One cluster gets through a small tensor sooner than two kernels would.
  constexpr std::int64_t kSmallTensor = 1 << 18;
  RowProblem pass = problem;
  if (problem.rows.count <= kBandRows && problem.rows.count * problem.width <= kSmallTensor) {
    pass.matrix_rows = problem.rows.count;
    return launch_rows(gpu, pass, stream);
  }
  check(cudaMemsetAsync(problem.summary.data, 0, sizeof(float), native(stream)), "quantize");
  pass.sink = Sink::kMeasure;
  pass.total.data = nullptr;
  launch_rows(gpu, pass, stream);
  pass = problem;
  pass.scheme = Scheme::kStatic;
  launch_rows(gpu, pass, stream);
}

void sample(const Gpu& gpu, const SampleProblem& problem, Stream stream) {
  launch_logits(gpu, "sample", problem, sampling_kernel, stream);
}

void score(const Gpu& gpu, const ScoreProblem& problem, Stream stream) {
  launch_logits(gpu, "logprobs", problem, scoring_kernel, stream);
}

void row_gradients(const Gpu& gpu, const RowGradientProblem& problem, Stream stream) {
  const RowProblem& p = problem.row;
  const auto layout_for = [&](TeamKind team) {
    const std::int64_t wanted = greater(ceil_div(p.width, team.packs * kPackColumns), kUsualPacks);
    if (wanted <= kWarpSize) return several_rows_to_a_block(wanted);
    return problem.needs_whole_row() ? whole_rows(gpu, wanted)
                                     : independent_pieces(gpu, p.rows.count, wanted);
  };
  const bool is_activation = problem.formula == RowGradientProblem::Formula::kActivation;
  TeamKind team{gradient_packs(is_activation), true, Reach::kOneSpan};
  if (!is_dense(p) || !is_dense(problem.third) || !is_aligned(problem.of_up, 16) ||
      layout_for(team).shape.spans > 1) {
    team = general_team(p);
  }
  const Layout layout = layout_for(team);
  launch_kernel(gpu, "backward", launch_of(gpu, p, gradient_kernel(problem, team), layout), stream,
                problem, layout.shape);
  if (problem.weight_parts != nullptr) sum_weight_terms(gpu, problem, stream);
}

}  // namespace samebits::gpu
