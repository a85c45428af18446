// A pack of a row: to and from memory, and to and from fp32.
#pragma once

#include "core/row_problem.h"
#include "cuda/rowwise/team.cuh"

namespace samebits::gpu {

using RowOffsets = RowProblem::Offsets;

template <class T>
using RowPack = Pack<T, kPackColumns>;

template <class T>
__device__ __noinline__ RowPack<T> load_called(const T* from, std::int64_t stride, int valid) {
  return RowPack<T>::load(from, stride, valid);
}

template <class T>
__device__ __noinline__ void store_called(RowPack<T> pack, T* to, std::int64_t stride, int valid) {
  pack.store(to, stride, valid);
}

// What lies past the row's end is zero.
template <class T, Access kAccess>
SAMEBITS_DEVICE RowPack<T> load(const RowOperand<const void>& operand, std::int64_t offset,
                                const Place<kAccess>& at) {
  const T* row = static_cast<const T*>(operand.data) + offset;
  if constexpr (kAccess == Access::kDense) {
    RowPack<T> pack{};
    if (at.valid > 0) pack = RowPack<T>::load_aligned(row + at.column);
    return pack;
  } else if constexpr (kAccess == Access::kCalled) {
    return load_called(row + at.column * operand.stride, operand.stride, at.valid);
  } else {
    return RowPack<T>::load(row + at.column * operand.stride, operand.stride, at.valid);
  }
}

// For an operand that may be absent.
template <class T, Access kAccess>
SAMEBITS_DEVICE RowPack<T> load_or_zeros(const RowOperand<const void>& operand, std::int64_t offset,
                                         Place<kAccess> at) {
  if (operand.data == nullptr) at.valid = 0;
  return load<T>(operand, offset, at);
}

// For a place that is at least partly within the row.
template <class T, Access kAccess>
SAMEBITS_DEVICE void store(const RowOperand<void>& operand, std::int64_t offset,
                           const Place<kAccess>& at, const RowPack<T>& pack) {
  T* row = static_cast<T*>(operand.data) + offset;
  if constexpr (kAccess == Access::kDense) {
    pack.store_aligned(row + at.column);
  } else if constexpr (kAccess == Access::kCalled) {
    store_called(pack, row + at.column * operand.stride, operand.stride, at.valid);
  } else {
    pack.store(row + at.column * operand.stride, operand.stride, at.valid);
  }
}

template <class T>
SAMEBITS_DEVICE Values<float> widen(const RowPack<T>& pack) {
  Values<float> values;
#pragma unroll
  for (int i = 0; i < kPackColumns; i += 2) {
    const arith::Pair<float> wide = arith::widen_pair(pack.pairs[i / 2]);
    values.of[i] = wide.low();
    values.of[i + 1] = wide.high();
  }
  return values;
}

template <class T>
SAMEBITS_DEVICE RowPack<T> narrow(const Values<float>& values) {
  RowPack<T> pack;
#pragma unroll
  for (int i = 0; i < kPackColumns; i += 2) {
    pack.pairs[i / 2] = arith::narrow_pair<T>(values.of[i], values.of[i + 1]);
  }
  return pack;
}

// The largest of the values' magnitude_bits.
template <class T>
SAMEBITS_DEVICE std::uint32_t largest_magnitude(RowPack<T> pack) {
  const auto larger = [](auto a, auto b) { return arith::larger_magnitudes(a, b); };
  const auto both = arith::widen_pair(arith::tree(pack.pairs, kPackColumns / 2, larger));
  return greater(arith::magnitude_bits(both.low()), arith::magnitude_bits(both.high()));
}

// formula(a value of each pack), rounded to T.
template <class T, class Formula, class... Packs>
SAMEBITS_DEVICE RowPack<T> map(Formula formula, const Packs&... packs) {
  const auto apply = [&](const auto&... wide) {
    Values<float> result;
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) result.of[i] = formula(wide.of[i]...);
    return narrow<T>(result);
  };
  return apply(widen(packs)...);
}

}  // namespace samebits::gpu
