// Attention where each sequence has one query. It has the main kernel's bits, but starts sooner and
// ends sooner: its code is small, and all of a block's warps work on one token.
#include <cute/arch/copy_sm90_desc.hpp>

#include "cuda/attention/find_sequence.cuh"
#include "cuda/sm90/attention/decode/segment.cuh"
#include "cuda/sm90/attention/decode/work_list.cuh"

namespace samebits::gpu::attention::decode {
namespace {

template <class Config, int kBands>
SAMEBITS_DEVICE void merge(Sums<Config, kBands>& total, const Sums<Config, kBands>& segment,
                           float rate) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const arith::SegmentMerge merged(total.weights[band], segment.weights[band], rate);
#pragma unroll
    for (int i = 0; i < 2 * Sums<Config, kBands>::kPairs; ++i) {
      float& value = total.values[i / 2][2 * band + i % 2];
      value = merged(value, segment.values[i / 2][2 * band + i % 2]);
    }
  }
}

// A token that is one part has its results now. Any other leaves its sums to the merge kernel.
template <class Config, int kBands>
SAMEBITS_DEVICE void store(const Params& params, const Sums<Config, kBands>& sums, int warp,
                           const Token& token, int kv_head, int segment) {
  using T = typename Config::Element;
  const AttentionProblem& p = params.problem;
  if (params.partials.tokens != nullptr && threadIdx.x + kv_head + segment == 0) {
    params.partials.tokens[token.index] = token.parts;
  }
  const bool stores_weights = warp == 0 && lane() % 4 == 0;
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    if (own_row(band) >= p.group) continue;
    const int head = kv_head * p.group + own_row(band);
    const arith::Weights& weights = sums.weights[band];
    if (token.parts.count > 1) {
      const std::int64_t place = token.parts.first_of(p, head) + segment;
      if (stores_weights) params.partials.weights[place] = weights;
#pragma unroll
      for (int pair = 0; pair < sums.kPairs; ++pair) {
        float* to = params.partials.values + place * Config::kHeadSize + sums.column(warp, pair);
        *reinterpret_cast<float2*>(to) = {sums.values[pair][2 * band],
                                          sums.values[pair][2 * band + 1]};
      }
      continue;
    }
    const arith::AttentionResult result = Config::result(p, weights, token.parts.seen, head);
    T* out = p.of_token<T>(p.out, token.index, head);
#pragma unroll
    for (int pair = 0; pair < sums.kPairs; ++pair) {
      if (sums.column(warp, pair) >= Config::head_size(p)) break;
      const float* values = sums.values[pair] + 2 * band;
      Pack<T, 2>{{arith::narrow_pair<T>(result(values[0]), result(values[1]))}}.store(
          out + sums.column(warp, pair) * p.out.stride, p.out.stride, 2);
    }
    if (stores_weights && p.lse != nullptr) {
      p.lse[token.index * p.heads() + head] = result.log_sum_exp();
    }
  }
}

// Leaves the problem to the main kernel.
SAMEBITS_DEVICE void decline(const Params& params) {
  if (blockIdx.x > 0) return;
  if (params.counter != nullptr) *params.counter = 0;
  if (params.partials.tokens == nullptr) return;
  for (int token = threadIdx.x; token < params.problem.tokens(); token += blockDim.x) {
    params.partials.tokens[token] = {};
  }
}

// A block's items are a part and a head of keys each. A rehearsal only prefetches for the first.
template <class Config, int kBands>
SAMEBITS_DEVICE void attend_to_items(const Params& params,
                                     typename Segments<Config, kBands>::Memory& memory,
                                     bool is_rehearsal) {
  using T = typename Config::Element;
  const AttentionProblem& p = params.problem;
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  WorkList<Config> list(params);
  unsigned entries = 0;  // that have been through the ring
  for (unsigned item = blockIdx.x; list.reach(item / p.kv_heads); item += gridDim.x) {
    const int part = item / p.kv_heads;
    const int kv_head = item % p.kv_heads;
    const Token token = list.token_of(part);
    const int segment = part - token.parts.first;
    const Segments<Config, kBands> segments(
        memory, warp, p, p.of_token<const T>(p.q, token.index, kv_head * p.group));
    const Sequence sequence{.index = token.sequence, .first_slot = token.first_slot};
    Sums<Config, kBands> total;
    const KeySpan seen{Config::first(token.first_key), token.parts.seen};
    const int first = (seen.first & -kSegmentKeys) + segment * kSegmentKeys;
    // With as many parts as segments, this runs once.
    for (int start = first; start < seen.end; start += token.parts.count * kSegmentKeys) {
      const int key = max(start, seen.first & -kTileKeys);
      const KeySpan present = Config::span(seen.within(key, start + kSegmentKeys - key));
      if (present.size() == 0) break;
      TileRing<Config> ring(params, memory.ring, warp, entries, {sequence, kv_head, key, present});
      if (is_rehearsal) return ring.prefetch();
      entries += ring.entries();
      const auto sums = segments.attend(ring);
      if (start == first) {
        total = sums;
      } else {
        merge(total, sums, p.rate);
      }
    }
    if (is_rehearsal) return;
    store(params, total, warp, token, kv_head, segment);
  }
}

// Finding a token's keys is a long chain of reads. So while the previous kernel still runs, a block
// rehearses it. What it reads then may yet change, but is checked as always and only prefetched.
template <class Config, int kBands>
__global__ void __launch_bounds__(kWarps * 32, blocks_per_multiprocessor(Config::kHeadSize))
    decode_tokens(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<typename Segments<Config, kBands>::Memory*>(bytes);
  if (params.maps.run_keys > 0 && threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&params.maps.k);
    cute::prefetch_tma_descriptor(&params.maps.v);
  }
  memory.ring.initialize();
#pragma unroll 1  // the same code, so that it is in the instruction cache too
  for (int pass = 0; pass < 2; ++pass) {
    if (pass == 1) {
      cudaGridDependencySynchronize();
      cudaTriggerProgrammaticLaunchCompletion();
      asm volatile("fence.acquire.gpu;" ::: "memory");  // drops what the rehearsal left in L1
      __syncwarp();
      if (params.may_decline && !has_single_queries(params.problem)) return decline(params);
    }
    attend_to_items<Config, kBands>(params, memory, pass == 0);
  }
}

template <class Config, int kBands>
Kernel kernel_of() {
  constexpr int kSharedBytes = sizeof(typename Segments<Config, kBands>::Memory);
  static_assert(blocks_per_multiprocessor(Config::kHeadSize) * (kSharedBytes + 1024) <= 228 << 10);
  return {reinterpret_cast<const void*>(decode_tokens<Config, kBands>), kSharedBytes};
}

}  // namespace

Kernel kernel(const AttentionProblem& problem) {
  return with_plainest_config(problem, [&]<class Config>(Config) {
    return problem.group <= kLargestGroup / 2 ? kernel_of<Config, 1>() : kernel_of<Config, 2>();
  });
}

}  // namespace samebits::gpu::attention::decode
