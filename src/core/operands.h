// Indices, settings and heads, as a back end reads them.
#pragma once

#include <cstdint>

#include "arith/portable.h"

namespace samebits {

// A vector or a matrix of integers. `data` is null for one that is absent.
struct Indices {
  const void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  bool is_wide = false;

  SAMEBITS_HD bool exists() const { return data != nullptr; }

  SAMEBITS_HD std::int64_t at(std::int64_t row, std::int64_t column = 0) const {
    const std::int64_t offset = row * row_stride + column * column_stride;
    return is_wide ? static_cast<const std::int64_t*>(data)[offset]
                   : static_cast<const std::int32_t*>(data)[offset];
  }
};

// One number for all rows, or one for each.
struct RowNumbers {
  float of_all = 0.0F;
  const float* of_rows = nullptr;
  std::int64_t stride = 0;

  SAMEBITS_HD float at(std::int64_t row) const {
    return of_rows == nullptr ? of_all : of_rows[row * stride];
  }
};

// A vector for each head of each token. A dimension that the layout lacks has a stride of 0.
template <class Void>
struct Heads {
  Void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t stride = 0;  // along the vector
  std::int64_t page_stride = 0;

  template <class T>
  SAMEBITS_HD T* at(std::int64_t row, std::int64_t token, std::int64_t head) const {
    return static_cast<T*>(data) + row * batch_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace samebits
