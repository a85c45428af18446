// A product whose results are summed over ranks, as a back end gets it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "comm/request.h"
#include "core/gemm_problem.h"
#include "core/row_problem.h"
#include "samebits/device.h"

namespace samebits {

struct SummedProduct {
  // Of all rows, but for where its output is. The addend is for rank 0 alone.
  GemmProblem gemm;
  std::optional<RowProblem> prepare;  // writes its x
  std::int64_t rows_per_rank = 0;
  // Whether `out` has all rows, or this rank's and their padding. It is contiguous.
  bool has_all = false;
  View out;
};

// A way to run it in one kernel.
struct Fusion {
  // Ranks that are to exchange anything have to have the same.
  std::uint64_t signature = 0;
  // Each rank writes only its own rows, even of an output that has all.
  bool scatters = false;
  // Starts what comes before that kernel, and waits for no peer.
  std::function<void(Stream)> prepare;
  std::function<void(const Request&, Stream)> start;
};

}  // namespace samebits
