#pragma once

#include "core/gemm_problem.h"
#include "cuda/common/pack.cuh"

namespace samebits::gpu::experts {

// A thread's columns of any row of a matrix.
template <class T>
struct Columns {
  static constexpr int kSize = Pack<T>::kSize;

  std::int64_t first;
  int valid;

  SAMEBITS_DEVICE Columns(std::int64_t pack, std::int64_t width)
      : first(pack * kSize), valid(static_cast<int>(lesser(width - first, kSize))) {}

  SAMEBITS_DEVICE Pack<T> load(const Matrix<const void>& matrix, std::int64_t row) const {
    return Pack<T>::load(static_cast<const T*>(matrix.data) + matrix.at(row, first),
                         matrix.column_stride, valid);
  }
  SAMEBITS_DEVICE void store(const Matrix<void>& matrix, std::int64_t row, Pack<T> pack) const {
    pack.store(static_cast<T*>(matrix.data) + matrix.at(row, first), matrix.column_stride, valid);
  }
};

}  // namespace samebits::gpu::experts
