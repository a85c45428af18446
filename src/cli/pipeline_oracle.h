#pragma once

#include <optional>

#include "cli/pipeline.h"

namespace samebits::cli {

struct PipelineCheck {
  // The first whose shard differs from the tree and the scalar arithmetic.
  std::optional<int> wrong_rank;
  // |output - exact| / |exact|, in the Euclidean norm, against float64.
  double error = 0;
};

// Of every row. `output` has all ranks' shards.
PipelineCheck check_pipeline(const Pipeline& pipeline, const PipelineInputs& inputs,
                             const Shards& output);

}  // namespace samebits::cli
