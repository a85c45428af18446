// What a warp does with each finished segment of its 16 rows: merges it with those before and at
// last stores the results, or else leaves it to the merge kernel.
#pragma once

#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/work_item.cuh"
#include "cuda/common/pack.cuh"

namespace samebits::gpu::attention {

// The merged segments lie as they do in the warp's registers, in vectors of four. The first
// kSharedTotals of those are in shared memory, and the others in local memory.
template <class Config, int kSharedTotals>
class Epilogue {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  using Values = float[kHeadSize / 2];
  using LocalTotals = float4[greater(kHeadSize / 8 - kSharedTotals, 1)];

  // The results go through `shared` too, this many columns at a time.
  static constexpr int kStagedColumns = lesser(kHeadSize, 128);

  SAMEBITS_DEVICE Epilogue(const Work& work, void* shared, LocalTotals& local, int warp)
      : work_(work),
        totals_(static_cast<float4 (*)[32]>(shared)),
        local_(local),
        first_row_(warp * kWarpRows) {}

  // The work item's segment `index`. Spoils `values`.
  template <int kBlockRows>
  SAMEBITS_DEVICE void add(Values& values, const SegmentWeights& weights,
                           const Assignment<kBlockRows>& assignment, int index, bool is_last) {
    if (work_.splits > 1) return send(values, weights, assignment.item, index);
    merge(values, weights, index);
    if (unlikely(is_last)) {
      store(values, assignment.item, assignment.seen + first_row_);
      total_ = {};
      return;
    }
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 4) {
      total(i / 4) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

 private:
  static constexpr int kChunks = kStagedColumns / Pack<T>::kSize;

  // blockIdx.y is 0, but keeps the compiler from moving the local ones to registers.
  SAMEBITS_DEVICE float4& total(int vector) const {
    if (vector < kSharedTotals) return totals_[vector][lane()];
    return local_[vector - kSharedTotals + blockIdx.y];
  }

  SAMEBITS_DEVICE void merge(Values& values, const SegmentWeights& weights, int index) {
    const float rate = work_.problem.rate;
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
    const Partials& partials = work_.partials;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + pair_row(half);
      if (row >= item.rows) continue;
      const std::int64_t place =
          partials.first_of(work_.problem, item.sequence, item.head, item.first_row + row) +
          index * work_.splits + item.keys.origin / kSegmentKeys;
      if (lane() % 4 == 0) partials.weights[place] = weights.of[half];
      float* to = partials.values + place * kHeadSize;
#pragma unroll
      for (int i = 2 * half; i < kHeadSize / 2; i += 4) {
        *reinterpret_cast<float2*>(to + column_of(i)) = {values[i], values[i + 1]};
      }
    }
  }

  // The rows go through shared memory, so that they are written whole.
  SAMEBITS_DEVICE void store(const Values& values, const WorkItem& item, const int* seen) const {
    const AttentionProblem& p = work_.problem;
    const int first_row = item.first_row + first_row_;
    const auto result_of = [&](int half) {
      return Config::result(p, total_.of[half], seen[pair_row(half)],
                            p.head_of(item.head, first_row + pair_row(half)));
    };
    const arith::AttentionResult results[] = {result_of(0), result_of(1)};
    const int rows = uniform(min(item.rows - first_row_, kWarpRows));
    // Of the four threads that share two rows, the first two take one each.
    if (const int row = pair_row(lane() % 2); p.lse != nullptr && lane() % 4 < 2 && row < rows) {
      const arith::AttentionResult own = lane() % 2 == 0 ? results[0] : results[1];
      p.lse[p.query_number(item.sequence, item.head, first_row + row)] = own.log_sum_exp();
    }
    const auto staged = [&](int row, int chunk) {
      return reinterpret_cast<Pack<T>*>(totals_) + row * kChunks + (chunk ^ row % 8);
    };
#pragma unroll
    for (int first = 0; first < kHeadSize; first += kStagedColumns) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kStagedColumns / 2; i += 2) {
        const arith::AttentionResult& result = results[row_of(i)];
        staged(pair_row(i / 2), i / 4)->pairs[lane() % 4] =
            arith::narrow_pair<T>(result(values[first / 2 + i]), result(values[first / 2 + i + 1]));
      }
      __syncwarp();
      T* own = p.query<T>(p.out, item.sequence, item.head, first_row + lane());
      const int chunk = lane() % kChunks;
      const int column = first + chunk * Pack<T>::kSize;
#pragma unroll 2
      for (int done = 0; done < rows; done += 32 / kChunks) {
        const int row = done + lane() / kChunks;
        T* to = of_lane(own, row);
        if (row >= rows || column >= Config::head_size(p)) continue;
        Pack<T>::load_aligned(staged(row, chunk))
            .store(to + column * p.out.stride, p.out.stride, Pack<T>::kSize);
      }
    }
    __syncwarp();
  }

  const Work& work_;
  float4 (*totals_)[32];
  LocalTotals& local_;
  int first_row_;
  SegmentWeights total_;
};

}  // namespace samebits::gpu::attention
