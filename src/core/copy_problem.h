#pragma once

#include <cstdint>

#include "core/index_space.h"
#include "samebits/view.h"

namespace samebits {

// Copies the bits of a tensor that has any strides into contiguous memory. It is not empty.
struct CopyProblem {
  CopyProblem(void* out, const ConstView& source)
      : to(out), from(source.data), dtype(source.dtype) {
    for (int dim = 0; dim < source.rank(); ++dim)
      rows.append(source.shape[dim], {source.strides[dim]});
    if (rows.rank == 0) return;
    --rows.rank;
    width = rows.sizes[rows.rank];
    stride = rows.strides[rows.rank].of[0];
    rows.count /= width;
  }

  void* to;
  const void* from;
  DType dtype;
  IndexSpace<1> rows;
  std::int64_t width = 1;
  std::int64_t stride = 1;  // along a row
};

}  // namespace samebits
