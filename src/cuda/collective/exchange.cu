// The collectives that know nothing of rows.
#include "core/dispatch.h"
#include "cuda/collective/block_team.cuh"
#include "cuda/collective/collective_kernels.h"
#include "cuda/collective/rank_sum.cuh"
#include "cuda/rowwise/quantizers.cuh"

namespace samebits::gpu {
namespace {

// What lies past the end of x is zero.
template <class T>
SAMEBITS_DEVICE void sum_piece(const Piece& piece) {
  constexpr int kSize = sizeof(T);
  const Extent extent = piece.of(piece.call.x);
  T* to = reinterpret_cast<T*>(piece.target(Collective::kData));
  const int real = extent.real_bytes / kSize;
  constexpr int kStep = kExchangeThreads * sizeof(Pack<T>);
#pragma unroll 1
  for (int at = threadIdx.x * sizeof(Pack<T>); at < extent.real_bytes; at += kSummedPacks * kStep) {
    Pack<T> sums[kSummedPacks];
    sum_of_ranks(sums, {piece.inbound.sources, piece.world_size, at, kStep, extent.real_bytes},
                 piece.call.widens);
#pragma unroll
    for (int i = 0; i < kSummedPacks; ++i) {
      const int first = (at + i * kStep) / kSize;
      if (first < real) sums[i].store(to + first, 1, real - first);
    }
  }
#pragma unroll 1
  for (int i = real + threadIdx.x; i < extent.bytes / kSize; i += kExchangeThreads) to[i] = T{};
}

SAMEBITS_DEVICE void add_integers(const Piece& piece) {
  constexpr int kInFlight = 16;
  const Extent extent = piece.of(piece.call.x);
  auto* to = reinterpret_cast<std::uint64_t*>(piece.target(Collective::kData));
#pragma unroll 1
  for (int first = threadIdx.x; first < extent.bytes / 8; first += kInFlight * kExchangeThreads) {
    std::uint64_t sums[kInFlight] = {};
#pragma unroll 1
    for (int peer = 0; peer < piece.world_size; ++peer) {
      const auto* terms = reinterpret_cast<const unsigned long long*>(piece.inbound.sources[peer]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kExchangeThreads;
        sums[i] += at < extent.real_bytes / 8 ? __ldcs(terms + at) : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kExchangeThreads;
      if (at < extent.bytes / 8) to[at] = sums[i];
    }
  }
}

template <class T>
SAMEBITS_DEVICE void encode_piece(const Piece& piece) {
  constexpr int kInFlight = 8 / sizeof(T);
  const float scale = arith::from_bits(piece.scale_bits());
  if (piece.index == 0 && BlockTeam::leads()) {
    *reinterpret_cast<float*>(piece.target(Collective::kScale)) = scale;
  }
  const float multiplier = arith::multiplier_of(scale);
  const auto* from = reinterpret_cast<const RowPack<T>*>(piece.inbound.sources[piece.rank]);
  auto* to = reinterpret_cast<RowPack<arith::E4M3>*>(piece.target(Collective::kData));
  const int count = piece.of(piece.call.x).bytes / static_cast<int>(sizeof(RowPack<T>));
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kExchangeThreads) {
    RowPack<T> packs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kExchangeThreads;
      if (at < count) packs[i] = RowPack<T>::load_aligned(from + at);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * kExchangeThreads;
      if (at < count) encode(packs[i], multiplier).store_aligned(to + at);
    }
  }
}

// The bits of the largest of the rows' scales, for all threads.
SAMEBITS_DEVICE std::uint32_t largest_scale(const Collective& call) {
  __shared__ std::uint32_t largest;
  if (BlockTeam::leads()) largest = 0;
  __syncthreads();
  std::uint32_t own = 0;
  for (std::int64_t i = threadIdx.x; i < call.scale_count; i += kExchangeThreads) {
    own = greater(own, arith::to_bits(call.scales[i]));
  }
  atomicMax(&largest, own);
  __syncthreads();
  return largest;
}

__global__ void __maxnreg__(kCollectiveRegisters)
    exchange(const __grid_constant__ HeapHandle heap, const __grid_constant__ Collective call) {
  using Work = Collective::Work;
  const BlockTeam team(heap);
  const std::uint64_t note = call.work == Work::kEncode ? largest_scale(call) : call.lent_at;
  Exchange<BlockTeam>(team, heap, call, blockIdx.x, gridDim.x).run(note, [&](const Piece& piece) {
    if (call.work == Work::kCopy) {
      return team.copy(heap.world_size, call.units * call.x.unit_bytes,
                       [&](int peer) { return piece.copy_from(peer); });
    }
    if (call.work == Work::kAddIntegers) return add_integers(piece);
    with_float(call.x.dtype, [&](auto type) {
      using T = decltype(type);
      call.work == Work::kSum ? sum_piece<T>(piece) : encode_piece<T>(piece);
    });
  });
}

}  // namespace

const void* exchange_kernel() { return reinterpret_cast<const void*>(exchange); }

}  // namespace samebits::gpu
