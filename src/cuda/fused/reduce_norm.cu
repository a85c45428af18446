// Reduce-scatter, residual, RMSNorm, quantize and all-gather: the exchange, around the row kernel's
// norm and sinks. Only the source of the rows is new.
#include "cuda/collective/block_team.cuh"
#include "cuda/collective/rank_sum.cuh"
#include "cuda/fused/reduce_norm.h"
#include "cuda/rowwise/quantizers.cuh"

namespace samebits::gpu {
namespace {

using RowTeam = Team<kUsualPacks, Access::kDense, Reach::kOneBlock>;
static_assert(kFusedWidthMultiple == kPackColumns);
static_assert(kWidestFusedRow == kResidentThreads * kUsualPacks * kPackColumns);

// A row's offsets, where that of x is within the ranks' pieces.
struct SummedRow : RowOffsets {
  int ranks;  // none for padding
  bool widens;
};

// The tree of the ranks' rows, and the residual if there is one.
template <class T>
class Summed : public Held<T, RowTeam> {
 public:
  using Held<T, RowTeam>::Held;

  SAMEBITS_DEVICE void seek(const RowTeam& team, int span, Pass) {
    if (span == this->span_) return;
    this->span_ = span;
    const RowProblem& p = this->p_;
    auto& packs = this->packs_;
    sum(static_cast<int>(team.place(span, 0).column));
    if (p.second.data == nullptr) return;
    RowPack<T> residual[RowTeam::kPacks];
    this->template read<T>(residual, team, span, p.second, RowProblem::kSecond);
#pragma unroll
    for (int i = 0; i < RowTeam::kPacks; ++i) packs[i] = packs[i] + residual[i];
    team.for_each_pack(span, [&](const auto& at) {
      store(p.total, this->offsets_.of[RowProblem::kTotal], at, packs[at.pack]);
    });
  }

 private:
  SAMEBITS_DEVICE void sum(int column) {
    constexpr int kSize = sizeof(T);
    const auto& row = static_cast<const SummedRow&>(this->offsets_);
    const int start = static_cast<int>(row.of[RowProblem::kX]) * kSize;
    const int end = start + static_cast<int>(this->p_.width) * kSize;
#pragma unroll
    for (int first = 0; first < kPackColumns; first += Pack<T>::kSize) {
      Pack<T> sums[RowTeam::kPacks];
      sum_of_ranks(sums,
                   {BlockTeam::inbound().sources, row.ranks, start + (column + first) * kSize,
                    kWarpSize * sizeof(RowPack<T>), end},
                   row.widens);
#pragma unroll
      for (int i = 0; i < RowTeam::kPacks; ++i) {
#pragma unroll
        for (int pair = 0; pair < Pack<T>::kSize / 2; ++pair) {
          this->packs_[i].pairs[first / 2 + pair] = sums[i].pairs[pair];
        }
      }
    }
  }
};

// The first of two kernels for Scheme::kTensor also writes the scale that each row would have.
struct StoreAndMeasure {
  template <class Producer>
  SAMEBITS_DEVICE static void drain(RowTeam& team, Producer& producer, const RowProblem& problem,
                                    const RowOffsets& offsets) {
    Store::drain(team, producer, problem, offsets);
    if (problem.summary.data == nullptr) return;
    const std::uint32_t amax = team.across_row(held_amax(team, producer, 0), 0U, Greater{});
    if (team.leads()) problem.scale<float>(offsets, 0) = arith::scale_of<float>(amax);
  }
};

// Of a row of an output from the operand's address, which is the heap's if the output is collected.
SAMEBITS_DEVICE std::int64_t offset_of(const Piece& piece, int row, Collective::Output which,
                                       const RowOperand<void>& operand) {
  const auto& output = piece.call.outputs[which];
  if (output.data == nullptr) return 0;
  const std::int64_t bytes =
      piece.target(which) + row * output.unit_bytes - static_cast<std::byte*>(operand.data);
  return bytes >> size_of(output.dtype) / 2;  // sizes of 1, 2 and 4
}

template <class T, class Sink>
__global__ void __maxnreg__(kCollectiveRegisters)
    reduce_norm(const __grid_constant__ HeapHandle heap, const __grid_constant__ Collective call,
                const __grid_constant__ RowProblem problem) {
  const BlockTeam block(heap);
  const TeamShape shape;
  RowTeam team(problem, shape);
  Exchange<BlockTeam>(block, heap, call, blockIdx.x, gridDim.x)
      .run(call.lent_at, [&](const Piece& piece) {
        const Extent extent = piece.of(call.x);
#pragma unroll 1
        for (int row = 0; row * call.x.unit_bytes < extent.bytes; ++row) {
          team.forget_places();
          SummedRow at;
          at.ranks = row * call.x.unit_bytes < extent.real_bytes ? heap.world_size : 0;
          at.widens = call.widens;
          at.of[RowProblem::kX] = row * static_cast<int>(problem.width);
          at.of[RowProblem::kOut] = offset_of(piece, row, Collective::kData, problem.out);
          at.of[RowProblem::kSummary] = offset_of(piece, row, Collective::kScale, problem.summary);
          at.of[RowProblem::kTotal] = at.of[RowProblem::kSecond] =
              (piece.index * call.units + row) * problem.width;
          RmsNorm<Summed<T>> producer(team, problem, at);
          Sink::drain(team, producer, problem, at);
        }
      });
}

}  // namespace

const void* reduce_norm_kernel(DType dtype, RowProblem::Sink sink, Scheme scheme) {
  return with_float(dtype, [&](auto type) {
    using T = decltype(type);
    return reinterpret_cast<const void*>(sink == RowProblem::Sink::kStore
                                             ? reduce_norm<T, StoreAndMeasure>
                                         : has_groups(scheme) ? reduce_norm<T, QuantizeGroups>
                                                              : reduce_norm<T, QuantizeRows>);
  });
}

}  // namespace samebits::gpu
