// The weighted sum of a token's rows, and its gradients. A thread reads all the terms of its own
// columns, so there are no atomics.
#include "arith/tree.h"
#include "cuda/common/warp.cuh"
#include "cuda/experts/columns.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {
namespace {

template <class T, class Value>
SAMEBITS_DEVICE Pack<T> rounded(Value value) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; i += 2) {
    pack.pairs[i / 2] = arith::narrow_pair<T>(value(i), value(i + 1));
  }
  return pack;
}

struct Term {
  int place;
  float weight;
  // How many levels of the tree are complete after it, or -1 if its run goes on.
  int levels;
};

// A token's terms, in the order of their rows.
struct Terms {
  Term of[kMaxChoices];
  int count;

  // A warp calls this, with a lane for each choice.
  SAMEBITS_DEVICE void sort(const CombineProblem& p, std::int64_t token, int all_levels) {
    const ChosenRows& chosen = p.chosen;
    const int choice = lesser(lane(), chosen.k - 1);
    const float weight = chosen.weight(token, choice);
    const int place = lane() < chosen.k ? chosen.place(token, choice) : -1;
    const int ends[] = {p.end_of_run(lane()), p.end_of_run(32 + lane())};
    int shard = 0;
    int rank = 0;
    int next_shard = kMaxExpertShards;
    for (int other = 0; other < chosen.k; ++other) {
      const int its_place = __shfl_sync(~0U, place, other);
      const int its_shard = __popc(__ballot_sync(~0U, ends[0] <= its_place)) +
                            __popc(__ballot_sync(~0U, ends[1] <= its_place));
      if (other == lane()) shard = its_shard;
      if (its_place < 0 || other == lane()) continue;
      const bool is_earlier = its_place < place || (its_place == place && other < lane());
      rank += is_earlier ? 1 : 0;
      if (!is_earlier) next_shard = lesser(next_shard, its_shard);
    }
    // Two runs meet at the level of the highest bit in which their numbers differ.
    const int levels = lesser(31 - __clz(shard ^ next_shard), all_levels);
    if (place >= 0) of[rank] = {place, weight, levels};
    const int found = __popc(__ballot_sync(~0U, place >= 0));
    if (lane() == 0) count = found;
  }
};

// The tree over the runs that have any terms; see arith::finish_run.
template <class T, int kLevels>
class RunTree {
 public:
  SAMEBITS_DEVICE void add(const Term& term, const Pack<T>& row) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) run_[i] = fmaf(term.weight, arith::widen(row[i]), run_[i]);
    if (term.levels < 0) return;
    Pack<T> sum = rounded<T>([&](int i) { return run_[i]; }) + Pack<T>{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) run_[i] = 0.0F;
#pragma unroll
    for (int level = 0; level <= kLevels; ++level) {
      if (level < term.levels) {
        sum = waiting_[level] + sum;
        waiting_[level] = {};
      } else if (level == term.levels) {
        waiting_[level] = sum;
      }
    }
  }

  // The last term completes all levels.
  SAMEBITS_DEVICE Pack<T> sum() const { return waiting_[kLevels]; }

 private:
  static constexpr int kSize = Pack<T>::kSize;

  float run_[kSize] = {};
  Pack<T> waiting_[kLevels + 1] = {};
};

// A block takes a token.
template <class T, int kLevels>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineProblem p) {
  constexpr int kInFlight = 8;
  __shared__ Terms terms;
  overlap_with_neighbours();
  if (threadIdx.x < 32) terms.sort(p, blockIdx.x, kLevels);
  __syncthreads();
  for (std::int64_t pack = threadIdx.x; pack * Pack<T>::kSize < p.chosen.width; pack += kThreads) {
    const Columns<T> own(pack, p.chosen.width);
    RunTree<T, kLevels> tree;
    for (int first = 0; first < terms.count; first += kInFlight) {
      Pack<T> rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        rows[i] = own.load(p.chosen.rows, terms.of[lesser(first + i, terms.count - 1)].place);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < terms.count) tree.add(terms.of[first + i], rows[i]);
      }
    }
    own.store(p.out, blockIdx.x, tree.sum());
  }
}

// A warp takes a choice.
template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_gradients(const __grid_constant__ CombineGradientProblem p) {
  constexpr int kSize = Pack<T>::kSize;
  const ChosenRows& chosen = p.chosen;
  overlap_with_neighbours();
  const unsigned index = blockIdx.x * kWarps + threadIdx.x / 32;
  const unsigned token = index / chosen.k;
  const int choice = static_cast<int>(index % chosen.k);
  if (token >= chosen.tokens) return;
  const int place = chosen.place(token, choice);
  const float weight = chosen.weight(token, choice);
  const std::int64_t steps = place < 0 ? 0 : ceil_div(chosen.width, 32 * kSize);
  arith::TreeSum<float, 40> tree(steps);
  float total = 0.0F;
  for (std::int64_t step = 0; step < steps; ++step) {
    const Columns<T> own(step * 32 + lane(), chosen.width);
    const Pack<T> gradient = own.load(p.gradient, token);
    const Pack<T> row = own.load(chosen.rows, place);
    own.store(p.of_rows, place,
              rounded<T>([&](int i) { return arith::widen(gradient[i]) * weight; }));
    float products[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) products[i] = arith::widen(gradient[i]) * arith::widen(row[i]);
    const float sum = arith::tree(products, kSize, arith::Plus{});
    total = tree.push(over_warp(sum, arith::Plus{}), arith::Plus{});
  }
  if (lane() != 0) return;
  static_cast<float*>(p.of_weights.data)[p.of_weights.at(token, choice)] = total + 0.0F;
}

}  // namespace

void run(const Gpu& gpu, const CombineProblem& p, Stream stream) {
  static_assert(kMaxExpertShards == 1 << 6);
  const auto kernel = with_float(
      p.out.dtype, [&]<class T>(T) { return p.shards <= 8 ? &combine<T, 3> : &combine<T, 6>; });
  launch(gpu, "combine", kernel, p.chosen.tokens, p, stream);
}

void run(const Gpu& gpu, const CombineGradientProblem& p, Stream stream) {
  const auto kernel =
      with_float(p.gradient.dtype, []<class T>(T) { return &combine_gradients<T>; });
  launch(gpu, "combine_backward", kernel, ceil_div(p.chosen.tokens * p.chosen.k, kWarps), p,
         stream);
}

}  // namespace samebits::gpu::experts
