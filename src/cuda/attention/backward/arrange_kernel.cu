// Copies each query and its result's gradient to their place in the order, and notes what the main
// kernel needs of them. It also gives the queries that see no key their gradient.
#include "arith/tree.h"
#include "cuda/attention/backward/work.h"
#include "cuda/attention/find_sequence.cuh"
#include "cuda/common/pack.cuh"

namespace samebits::gpu::attention::backward {
namespace {

// For score_gradient. `kLanes` neighbours each have a pack of the three vectors.
template <int kLanes, class T>
SAMEBITS_DEVICE float tree_of_terms(const Pack<T>& q, const Pack<T>& gradient, const Pack<T>& out) {
  float products[Pack<T>::kSize];
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    products[i] = arith::mean_term(q[i], gradient[i], out[i]);
  }
  float sum = arith::tree(products, Pack<T>::kSize, arith::Plus{});
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    sum += __shfl_xor_sync(~0U, sum, distance);
  }
  return sum;
}

template <class Config>
__global__ void __launch_bounds__(kArrangeWarps * 32)
    arrange_queries(const __grid_constant__ Work work) {
  using T = typename Config::Element;
  constexpr int kLanes = Config::kHeadSize / Pack<T>::kSize;
  static_assert(kArrangeWarpValues == 32 * Pack<T>::kSize);
  const AttentionProblem& p = work.problem.forward;
  const unsigned warps_per_token = ceil_div(p.heads(), 32 / kLanes);
  const unsigned warp = blockIdx.x * kArrangeWarps + threadIdx.x / 32;
  const int token = static_cast<int>(warp / warps_per_token);
  if (token >= p.tokens()) return;
  const int wanted = static_cast<int>(warp % warps_per_token) * (32 / kLanes) + lane() / kLanes;
  const int head = min(wanted, p.heads() - 1);
  const int column = lane() % kLanes * Pack<T>::kSize;
  const auto load = [&](const auto& of) {
    const T* vector = of.template at<const T>(token / p.queries, token % p.queries, head);
    return Pack<T>::load(vector + column * of.stride, of.stride, p.head_size - column);
  };
  const Pack<T> q = load(p.q);
  const Pack<T> gradient = load(work.problem.gradient);
  const Pack<T> out = load(p.out);
  const int number = token * p.heads() + head;
  const float lse = p.lse[number];
  int place = work.scratch.places[token];

  const Sequence s = sequence_of_token(p, token);
  const int query = token - p.first_token(s);
  const float mean = work.problem.mean(number, tree_of_terms<kLanes>(q, gradient, out));
  if (wanted != head || query < 0 || query >= s.queries) return;
  if (place < 0) place = work.scratch.counts[s.index].leading + ~place;
  // Offsets that run backward make sequences overlap, and a place may then be another one's.
  const int row = min(max(place, 0), s.queries - 1) * p.group + head % p.group;
  const int seen = p.seen(s, query);
  QueryRow* own = work.rows_of(s, head / p.group) + row;
  if (column == 0) {
    *own = {arith::offset_of(lse), mean, seen, query};
    work.problem.store_sink_term(number, seen, mean);
  }

  const bool is_finite = isfinite(mean);
  T* to = static_cast<T*>(work.scratch.vectors) + (own - work.scratch.rows) * Config::kHeadSize;
  (is_finite ? q : Pack<T>{}).store_aligned(to + column);
  to += std::int64_t{p.tokens()} * p.heads() * Config::kHeadSize;
  (is_finite ? gradient : Pack<T>{}).store_aligned(to + column);

  if (seen > 0 || column >= p.head_size) return;
  const auto pair = seen == 0 ? arith::Pair<T>{} : arith::narrow_pair<T>(NAN, NAN);
  Pack<T>{{pair, pair, pair, pair}}.store_aligned(
      work.problem.of_q.at<T>(s.index, s.first_query + query, head) + column);
}

}  // namespace

const void* arranging_kernel(const AttentionProblem& problem) {
  return with_config(problem, []<class Config>(Config) {
    return reinterpret_cast<const void*>(arrange_queries<Config>);
  });
}

}  // namespace samebits::gpu::attention::backward
