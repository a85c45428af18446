// What a consumer warp does with each finished segment of its 16 rows: merges it with those before
// and at last stores the results, or else leaves it to the merge kernel.
#pragma once

#include "cuda/common/pack.cuh"
#include "cuda/sm90/attention/online_softmax.cuh"
#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Epilogue {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  using Values = float[kHeadSize / 2];

  // The totals that have room neither in shared memory nor in registers.
  using LocalTotals = float4[greater(kHeadSize / 8 - kSharedTotals, 1)];

  SAMEBITS_DEVICE Epilogue(const Params& params, Shared<kHeadSize>& shared, LocalTotals& local,
                           int warp)
      : params_(params),
        totals_(shared.totals[warp]),
        local_(local),
        first_row_(warp * kWarpRows) {}

  // The work item's segment `index`. Spoils `values`.
  SAMEBITS_DEVICE void add(Values& values, const SegmentWeights& weights,
                           const Assignment& assignment, int index, bool is_last) {
    if (params_.splits > 1) return send(values, weights, assignment.item, index);
    merge(values, weights, index);
    if (unlikely(is_last)) {
      store(values, assignment);
      total_ = {};
      return;
    }
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 4) {
      total(i / 4) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

 private:
  static constexpr int kChunks = kHeadSize / Pack<T>::kSize;  // of a row of results

  // blockIdx.y is 0, but keeps the compiler from moving the local ones to registers.
  SAMEBITS_DEVICE float4& total(int vector) const {
    if (vector < kSharedTotals) return totals_[vector][lane()];
    return local_[vector - kSharedTotals + blockIdx.y];
  }

  SAMEBITS_DEVICE void merge(Values& values, const SegmentWeights& weights, int index) {
    const float rate = params_.problem.rate;
    const arith::SegmentMerge merges[] = {{total_.of[0], weights.of[0], rate},
                                          {total_.of[1], weights.of[1], rate}};
    if (index == 0) return;  // merging it with nothing would change no result
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 4) {
      const float4 before = total(i / 4);
      values[i] = merges[0](before.x, values[i]);
      values[i + 1] = merges[0](before.y, values[i + 1]);
      values[i + 2] = merges[1](before.z, values[i + 2]);
      values[i + 3] = merges[1](before.w, values[i + 3]);
    }
  }

  SAMEBITS_DEVICE void send(const Values& values, const SegmentWeights& weights,
                            const WorkItem& item, int index) const {
    const Partials& partials = params_.partials;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + pair_row(half);
      if (row >= item.rows) continue;
      const std::int64_t place =
          partials.first_of(params_.problem, item.sequence, item.head, item.first_row + row) +
          index * params_.splits + item.keys.split;
      if (lane() % 4 == 0) partials.weights[place] = weights.of[half];
      float* to = partials.values + place * kHeadSize;
#pragma unroll
      for (int i = 2 * half; i < kHeadSize / 2; i += 4) {
        *reinterpret_cast<float2*>(to + column_of(i)) = {values[i], values[i + 1]};
      }
    }
  }

  // The rows go through the memory that the totals had, so that they are written whole.
  SAMEBITS_DEVICE void store(const Values& values, const Assignment& assignment) const {
    const WorkItem& item = assignment.item;
    const int* seen = assignment.seen + first_row_;
    const AttentionProblem& p = params_.problem;
    const auto staged = [&](int row, int chunk) {
      return reinterpret_cast<Pack<T>*>(totals_) + row * kChunks + (chunk ^ row % 8);
    };
    const arith::AttentionResult results[] = {{total_.of[0], seen[pair_row(0)]},
                                              {total_.of[1], seen[pair_row(1)]}};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 2) {
      const arith::AttentionResult& result = results[row_of(i)];
      staged(pair_row(i / 2), i / 4)->pairs[lane() % 4] =
          arith::narrow_pair<T>(result(values[i]), result(values[i + 1]));
    }
    __syncwarp();
    const int rows = uniform(min(item.rows - first_row_, kWarpRows));
    T* own = p.query<T>(p.out, item.sequence, item.head, item.first_row + first_row_ + lane());
    const int chunk = lane() % kChunks;
#pragma unroll 2
    for (int done = 0; done < rows; done += 32 / kChunks) {
      const int row = done + lane() / kChunks;
      T* to = of_lane(own, row);
      if (row >= rows) continue;
      Pack<T>::load_aligned(staged(row, chunk))
          .store(to + chunk * Pack<T>::kSize * p.out.stride, p.out.stride, Pack<T>::kSize);
    }
    __syncwarp();
    if (p.lse != nullptr) store_lse(assignment);
  }

  // Of the four threads that share two rows, the first two take one each.
  SAMEBITS_DEVICE void store_lse(const Assignment& assignment) const {
    const WorkItem& item = assignment.item;
    const AttentionProblem& p = params_.problem;
    const int row = first_row_ + pair_row(lane() % 2);
    if (lane() % 4 >= 2 || row >= item.rows) return;
    const arith::Weights total = lane() % 2 == 0 ? total_.of[0] : total_.of[1];
    p.lse[p.query_number(item.sequence, item.head, item.first_row + row)] =
        arith::log_sum_exp(total, assignment.seen[row], p.rate);
  }

  const Params& params_;
  float4 (*totals_)[32];
  LocalTotals& local_;
  int first_row_;
  SegmentWeights total_;
};

}  // namespace samebits::gpu::attention
