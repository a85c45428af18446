// What `samebits reduce-norm` runs: reduce-scatter, RMSNorm, FP8 and all-gather, as stages and
// fused.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/job.h"
#include "samebits/group.h"

namespace samebits::cli {

enum Stage : std::uint8_t { kReduceScatter, kNorm, kQuant, kAllGather, kTotal, kFused, kStages };

// The defaults are what runs when no flag is given.
struct Pipeline {
  std::int64_t m = 8192;
  std::int64_t n = 7168;
  std::int64_t world_size = 8;
  DType dtype = DType::kFloat16;
  float eps = 1e-6F;
  std::uint64_t seed = 0;
  bool fp8_out = false;
  bool all_gather = false;
  std::int64_t heap_size = GroupOptions{}.heap_size;

  std::int64_t shard_rows() const { return rows_per_rank(m, static_cast<int>(world_size)); }
  DType out_dtype() const { return fp8_out ? DType::kFloat8E4M3 : dtype; }
  bool has(Stage stage) const {
    return (stage != kQuant || fp8_out) && (stage != kAllGather || all_gather);
  }
  // That one rank has to read and write. For kFused they are those of kTotal.
  double bytes_moved(Stage stage) const;
  Footprint footprint(Device device) const;
};

// On the CPU.
struct PipelineInputs {
  explicit PipelineInputs(const Pipeline& pipeline);

  std::vector<Tensor> partials;  // [M, N] for each rank
  Tensor norm_weight;
};

// The rows of `ranks` ranks, padding included, and with FP8 a scale for each of those ranks.
struct Shards {
  Shards(const Pipeline& pipeline, std::int64_t ranks, Device device = Device::cpu());

  Tensor data;
  Tensor scale;
};

struct PipelineResult {
  Shards output;  // of the stages, each shard from its owner
  std::string digest;
  // Whether the fused kernel gave the same, and every rank gathered the same.
  bool same_bits = true;
  std::array<std::optional<double>, kStages> milliseconds;
};

PipelineResult run_pipeline(const Pipeline& pipeline, const PipelineInputs& inputs, Device device,
                            const Repeats& repeats);

}  // namespace samebits::cli
