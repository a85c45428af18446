// A weight's gradient as an exact sum over sequences. A block takes one tile through all of them,
// and keeps its integers in registers meanwhile. So the sums cross memory once for each call, and
// no atomic is needed.
#include "cuda/sm90/grouped/sequence_sums.h"

#include "cuda/sm90/gemm/plain_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"
#include "cuda/sm90/grouped/loader.cuh"

namespace samebits::gpu {

// Each tile of a batch comes once for every sequence that has rows in its group. The blocks of a
// cluster have one group, and so stay in step.
class SequenceSchedule : public DenseSchedule {
 public:
  class Iterator {
   public:
    SAMEBITS_DEVICE Iterator(const DenseSchedule::Iterator& place, const SequenceSpans& spans)
        : place_(place), spans_(&spans), tile_(*place) {
      ++*this;
    }

    SAMEBITS_DEVICE const Tile& operator*() const { return tile_; }
    SAMEBITS_DEVICE bool exists() const { return place_.exists(); }
    // Whether the last step stayed within one tile.
    SAMEBITS_DEVICE bool continues() const { return continues_; }

    SAMEBITS_DEVICE void operator++() {
      for (continues_ = true; exists(); continues_ = false) {
        while (next_ < spans_->count) {
          const RowRange range = spans_->range(tile_.inner, next_++);
          tile_.first = uniform(range.first);
          tile_.end = uniform(range.end);
          if (tile_.first < tile_.end) return;
        }
        ++place_;
        tile_ = *place_;
        next_ = 0;
      }
    }

   private:
    DenseSchedule::Iterator place_;
    const SequenceSpans* spans_;
    Tile tile_;
    int next_ = 0;
    bool continues_ = false;
  };

  // An earlier kernel may still be writing the spans, or the sums.
  SAMEBITS_DEVICE SequenceSchedule(const SequenceParams& params, int width)
      : DenseSchedule(params, width), spans_(params.spans) {
    cudaGridDependencySynchronize();
  }

  SAMEBITS_DEVICE Iterator begin() const { return {DenseSchedule::begin(), spans_}; }

  SAMEBITS_DEVICE static int stages_per_shard(const WgmmaParams& params, const Tile& tile) {
    return DepthGroupSchedule::stages_per_shard(params, tile);
  }

 private:
  const SequenceSpans& spans_;
};

// See DensePolicy.
struct SequencePolicy : DensePolicy {
  using Params = SequenceParams;
  using Schedule = SequenceSchedule;
  template <class Config>
  using LoaderOf = DepthGroupLoader<Config>;
  static constexpr bool kIsGrouped = true;
};

// A thread's sums of a tile. They are not needed until the first chain ends, which hides the loads.
class TileSums {
 public:
  static constexpr int kPairs = kSequenceTileWidth / 4;

  SAMEBITS_DEVICE TileSums(const SequenceParams& params, const Tile& tile, int warp) : p_(params) {
    const int row = tile.row + warp * kWarpRows + pair_row(0);
    const int column = tile.column + pair_column(0);
    rows_ = params.m - row;
    columns_ = params.n - column;
    first_ = params.sums.data + tile.inner * params.inner.out_stride + params.out.at(row, column);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      sums_[pair] = is_inside(pair) ? __ldcs(address(pair)) : ulonglong2{};
    }
  }

  // Past the edges the chains may be NaN only if one within them is too.
  SAMEBITS_DEVICE void add(const float (&chains)[2 * kPairs], arith::TermRounder& rounded) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      sums_[pair].x += rounded(chains[2 * pair]);
      sums_[pair].y += rounded(chains[2 * pair + 1]);
    }
  }

  SAMEBITS_DEVICE void store() const {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (!is_inside(pair)) continue;
      // Like the loads, it makes way in L2 for the operands.
      asm volatile("st.global.cs.v2.u64 [%0], {%1, %2};" ::"l"(address(pair)), "l"(sums_[pair].x),
                   "l"(sums_[pair].y)
                   : "memory");
    }
  }

 private:
  SAMEBITS_DEVICE bool is_inside(int pair) const {
    return pair % 2 * 8 < rows_ && pair / 2 * 8 < columns_;
  }
  SAMEBITS_DEVICE ulonglong2* address(int pair) const {
    return reinterpret_cast<ulonglong2*>(first_ + pair % 2 * 8 * p_.out.row_stride + pair / 2 * 8);
  }

  const SequenceParams& p_;
  arith::Fixed* first_;
  int rows_;  // from this thread's first to the edge
  int columns_;
  ulonglong2 sums_[kPairs];
};

template <class Half>
using SequenceConfig =
    WgmmaConfig<OperandFormat::kPlain, Half, float, kSequenceTileWidth, Major::kMN, SequencePolicy>;

template <class Half>
SAMEBITS_DEVICE void sum_sequences(const SequenceParams& params, Pipeline& pipeline,
                                   std::byte* shared, int warp) {
  using Config = SequenceConfig<Half>;
  PlainChain<Config> chain(params, shared, warp);
  const Stagger<Config> stagger(params, warp);
  const SequenceSchedule schedule(params, Config::kWidth);
  auto rounded = params.sums.rounder();

  for (auto place = schedule.begin(); place.exists();) {
    TileSums sums(params, *place, warp);
    do {
      int left = SequenceSchedule::stages_per_shard(params, *place);
      const bool can_lead = left > params.lead;
      const auto run_stage = [&](bool resume) {
        if (can_lead) stagger.keep(left);
        --left;
        chain.start_stage(pipeline.acquire(), resume, [&] { pipeline.release_previous(resume); });
        pipeline.advance();
      };
      run_stage(false);
      ++place;  // in the shadow of that stage
#pragma unroll 1
      while (left > 0) run_stage(true);  // NOLINT(bugprone-infinite-loop)
      chain.finish();
      pipeline.release_previous();
      sums.add(chain.values, rounded);
    } while (place.continues());
    sums.store();
  }
  params.sums.report(rounded);
}

// The GEMM's own consumers have a tree where these have the sums.
template <>
SAMEBITS_DEVICE void consume<SequenceConfig<arith::BFloat16>>(const SequenceParams& params,
                                                              Pipeline& pipeline, std::byte* shared,
                                                              int warp) {
  sum_sequences<arith::BFloat16>(params, pipeline, shared, warp);
}
template <>
SAMEBITS_DEVICE void consume<SequenceConfig<arith::Float16>>(const SequenceParams& params,
                                                             Pipeline& pipeline, std::byte* shared,
                                                             int warp) {
  sum_sequences<arith::Float16>(params, pipeline, shared, warp);
}

const void* sequence_sums_kernel(DType half) {
  return with_half(half, []<class Half>(Half) {
    return reinterpret_cast<const void*>(wgmma_gemm<SequenceConfig<Half>>);
  });
}

}  // namespace samebits::gpu
