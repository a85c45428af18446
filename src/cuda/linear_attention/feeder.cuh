// The warps that do all of a scan but its steps. Each widens a few tokens of every chunk into
// shared memory, and afterwards sums their chains and stores them.
#pragma once

#include "arith/tree.h"
#include "core/dispatch.h"
#include "cuda/linear_attention/stage.cuh"

namespace samebits::gpu::linear_attention {

// Where a lane's values of one head begin, with as little as possible left to do for each token.
template <class T>
class Lane {
 public:
  Lane() = default;
  SAMEBITS_DEVICE Lane(const Vectors& vectors, int head, int first)
      : first_(reinterpret_cast<std::byte*>(vectors.at<T>(0, head) + first)) {
    asm("" : "+l"(first_));  // or the compiler would work it out again for each
  }

  SAMEBITS_DEVICE T* at(const Vectors& vectors, int token) const {
    const int stride = vectors.token_stride * static_cast<int>(sizeof(T));
    T* found = reinterpret_cast<T*>(first_ + std::int64_t{token} * stride);
    __builtin_assume(__isGlobal(found));
    return found;
  }

 private:
  std::byte* first_;
};

// A few of a lane's runs, on their way to shared memory. One that is never fetched stays zeros.
template <class T, int kCount>
struct Input {
  Lane<T> from;
  Run<T> runs[kCount] = {};
};

// T is q's type. Of the inner vectors, a lane has a run of each of the warp's tokens. Of the rest,
// it has one token's runs in each kPart columns.
template <class Kind, class Shape, class T>
class Feeder {
 public:
  using Chunk = StagedToken<Kind, Shape>[Shape::kTokens];

  SAMEBITS_DEVICE Feeder(const ScanProblem<Kind>& p, const Walk<Kind, Shape>& walk)
      : p_(p), walk_(walk), columns_left_(p.outer_size - walk.first_column - own_column()) {
    const int column = walk.first_column + own_column();
    for_each_inner(
        [&](int i, auto& own) { own.from = {p.inners[i], walk.head, lane() * kDeltaRun}; });
#pragma unroll
    for (int i = 0; i < Kind::kOuters; ++i) outers_[i].from = {p.outers[i], walk.head, column};
#pragma unroll
    for (int i = 0; i < Kind::kResults; ++i) results_[i] = {p.results[i], walk.head, column};
  }

  // A chunk is read from global memory two steps before it is needed. There is a barrier before
  // the first chunk, and one after each.
  SAMEBITS_DEVICE void run(Chunk* stages) {
    const int chunks = walk_.chunks();
    for (int step = -2; step <= chunks; ++step) {
      Chunk& spare = stages[(step + 1) & 1];
      if (step > 0) drain(walk_.chunk(step - 1), spare);
      __syncwarp();
      if (step >= -1 && step + 1 < chunks) stage(spare);
      if (step + 2 < chunks) fetch(walk_.chunk(step + 2));
      if (step >= -1 && step < chunks) meet();
    }
  }

 private:
  static constexpr int kNarrowInners = Kind::kInners - Kind::kWideInners;
  static constexpr int kPart = 32 * kDeltaRun / kFeederTokens;
  static constexpr int kParts = Shape::kColumns / kPart;
  using Result = std::conditional_t<std::is_same_v<Kind, arith::ForwardScan>, T, float>;

  SAMEBITS_DEVICE static int first_place() {
    return (threadIdx.x / 32 - kScanWarps) * kFeederTokens;
  }
  SAMEBITS_DEVICE static int own_place() { return first_place() + lane() * kDeltaRun / kPart; }
  SAMEBITS_DEVICE static int own_column() { return lane() * kDeltaRun % kPart; }

  template <class Visit>
  SAMEBITS_DEVICE void for_each_inner(Visit visit) {
#pragma unroll
    for (int i = 0; i < Kind::kWideInners; ++i) visit(i, wide_[i]);
#pragma unroll
    for (int i = 0; i < kNarrowInners; ++i) visit(Kind::kWideInners + i, narrow_[i]);
  }

  // Places past a chunk's end get its last token again, and nothing reads them.
  SAMEBITS_DEVICE void fetch(RowRange chunk) {
    const auto token = [&](int place) {
      return walk_.token(chunk, lesser(place, chunk.size() - 1));
    };
    if (lane() * kDeltaRun < p_.inner_size) {
      for_each_inner([&]<class Value>(int index, Input<Value, kFeederTokens>& own) {
#pragma unroll
        for (int i = 0; i < kFeederTokens; ++i) {
          own.runs[i] =
              Run<Value>::load_aligned(own.from.at(p_.inners[index], token(first_place() + i)));
        }
      });
    }
#pragma unroll
    for (int i = 0; i < Kind::kOuters; ++i) {
      const T* from = outers_[i].from.at(p_.outers[i], token(own_place()));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part * kPart < columns_left_)
          outers_[i].runs[part] = Run<T>::load_aligned(from + part * kPart);
      }
    }
    factors_ = p_.factors_of(token(own_place()), walk_.head);
  }

  SAMEBITS_DEVICE void stage(Chunk& staged) {
    for_each_inner([&](int index, const auto& own) {
#pragma unroll
      for (int i = 0; i < kFeederTokens; ++i) {
        store_run(staged[first_place() + i].inners[index] + lane() * kDeltaRun,
                  [&](int j) { return arith::widen(own.runs[i][j]); });
      }
    });
    auto& own = staged[own_place()];
#pragma unroll
    for (int i = 0; i < Kind::kOuters; ++i) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        store_run(own.outers[i] + part * kPart + own_column(), [&](int j) {
          return arith::scan_input<Kind>(i, arith::widen(outers_[i].runs[part][j]), factors_);
        });
      }
    }
    if (own_column() == 0) own.factors = factors_;
  }

  SAMEBITS_DEVICE void drain(RowRange chunk, const Chunk& staged) const {
    if (own_place() >= chunk.size()) return;
    const auto& own = staged[own_place()];
    const arith::DeltaFactors factors = own.factors;
#pragma unroll
    for (int index = 0; index < Kind::kResults; ++index) {
      Result* to = results_[index].at(p_.results[index], walk_.token(chunk, own_place()));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part * kPart >= columns_left_) break;
        const Run<float> totals = totals_of(own.results[index], part);
        store_run(to + part * kPart,
                  [&](int i) { return arith::scan_result<Kind>(totals[i], factors); });
      }
    }
  }

  // Swapping the two sides of a sum leaves the tree as it is, and spreads the lanes over the banks.
  SAMEBITS_DEVICE static Run<float> totals_of(
      const float (*by_warp)[kDeltaChains][Shape::kWarpColumns], int part) {
    constexpr int kChains = Kind::kEmitsChains ? kDeltaChains : 1;
    const int warp = own_column() / Shape::kWarpColumns;
    const auto& emitted = by_warp[part * kPart / Shape::kWarpColumns + warp];
    Run<float> chains[kChains];
#pragma unroll
    for (int i = 0; i < kChains; ++i) {
      chains[i] = Run<float>::load_aligned(emitted[i ^ warp] + own_column() % Shape::kWarpColumns);
    }
    return arith::tree(chains, kChains, [](auto a, const auto& b) { return a + b; });
  }

  const ScanProblem<Kind>& p_;
  Walk<Kind, Shape> walk_;
  int columns_left_;
  Input<float, kFeederTokens> wide_[greater(Kind::kWideInners, 1)];
  Input<T, kFeederTokens> narrow_[kNarrowInners];
  Input<T, kParts> outers_[Kind::kOuters];
  Lane<Result> results_[Kind::kResults];
  arith::DeltaFactors factors_;
};

}  // namespace samebits::gpu::linear_attention
