#include "cli/job.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <mutex>
#include <vector>

#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr std::int64_t kHeapSize = std::int64_t{1} << 26;

// What one rank holds and does.
class Rank {
 public:
  Rank(Group& group, const Layer& layer, const Inputs& inputs)
      : group_(group),
        layer_(layer),
        inputs_(inputs),
        rows_(rows_per_rank(layer.m, group.world_size())),
        summed_({rows_, layer.n}, layer.dtype, group.device()),
        own_(layer, rows_, group.device()),
        gathered_(layer, layer.all_gather ? rows_ * group.world_size() : 0, group.device()),
        workspace_({group.linear_reduce_scatter_workspace_bytes(
                       summed_, slice(inputs.x), slice(inputs.weight), layer.shards)},
                   DType::kFloat8E4M3, group.device()) {}

  void run() {
    const Stream stream = group_.stream();
    group_.linear_reduce_scatter(summed_, slice(inputs_.x), slice(inputs_.weight), layer_.shards,
                                 stream, {.workspace = workspace_.bytes()});
    rms_norm(layer_.fp8_out ? summed_ : own_.data, summed_, stream,
             {.weight = inputs_.norm_weight.view(), .eps = layer_.eps});
    if (layer_.fp8_out) quantize({own_.data, own_.scale}, summed_, stream);
    if (!layer_.all_gather) return;
    group_.all_gather(gathered_.data, own_.data, stream);
    if (layer_.fp8_out) group_.all_gather(gathered_.scale, own_.scale, stream);
  }

  // Copies the rows that this rank ends with, less the padding, to their place in `whole`.
  void report(Output& whole) const {
    const std::int64_t first = layer_.all_gather ? 0 : std::min(layer_.m, group_.rank() * rows_);
    const std::int64_t count = layer_.all_gather ? layer_.m : std::min(rows_, layer_.m - first);
    whole.copy_rows(first, layer_.all_gather ? gathered_ : own_, 0, count, group_.stream());
  }

 private:
  ConstView slice(const ConstView& whole) const {
    const std::int64_t k = layer_.k / group_.world_size();
    return whole.narrow(1, group_.rank() * k, k);
  }

  Group& group_;
  const Layer& layer_;
  const Inputs& inputs_;
  std::int64_t rows_;
  Tensor summed_;
  Output own_;
  Output gathered_;
  Tensor workspace_;
};

// A pass is timed from when the first rank may start to when the last has finished.
std::vector<double> time_passes(Group& group, Rank& rank, const Repeats& repeats) {
  for (int pass = 0; pass < repeats.warmup; ++pass) rank.run();
  std::vector<double> milliseconds;
  for (int pass = 0; pass < repeats.timed; ++pass) {
    group.synchronize();
    const auto ready = std::chrono::steady_clock::now();
    group.barrier();
    rank.run();
    group.barrier();
    const std::chrono::duration<double, std::milli> taken =
        std::chrono::steady_clock::now() - ready;
    milliseconds.push_back(taken.count());
  }
  return milliseconds;
}

}  // namespace

JobResult run_job(const Layer& layer, const Inputs& inputs, int world_size,
                  const Repeats& repeats) {
  return run_job(layer, inputs, std::vector(world_size, inputs.x.view().device), repeats);
}

JobResult run_job(const Layer& layer, const Inputs& inputs, std::span<const Device> devices,
                  const Repeats& repeats) {
  JobResult result{.output = Output(layer, layer.m), .digest = ""};
  std::vector<double> passes(repeats.timed, INFINITY);
  std::mutex mutex;
  launch_on(
      [&](Group& group) {
        std::optional<Inputs> moved;
        if (inputs.x.view().device != group.device()) moved = inputs.on(group.device());
        Rank rank(group, layer, moved ? *moved : inputs);
        const std::vector<double> own_passes = time_passes(group, rank, repeats);
        const std::lock_guard lock(mutex);
        // The rank that was ready last waited for nobody.
        std::ranges::transform(passes, own_passes, passes.begin(), std::ranges::min);
        rank.report(result.output);
        if (!layer.all_gather) return;
        const std::string digest = result.output.digest();
        result.ranks_agree &= result.digest.empty() || result.digest == digest;
        result.digest = digest;
      },
      devices, {.heap_size = kHeapSize});
  if (!layer.all_gather) result.digest = result.output.digest();
  std::ranges::sort(passes);
  result.milliseconds = passes[passes.size() / 2];
  return result;
}

Footprint footprint(const Layer& layer, int world_size, Device device) {
  const auto m = static_cast<double>(layer.m);
  const auto n = static_cast<double>(layer.n);
  const auto k = static_cast<double>(layer.k);
  const double inputs = 2 * (m * k + n * k + n);
  const double row = n * static_cast<double>(size_of(layer.out_dtype())) + 4;
  const double padded = m + world_size;
  const double ranks =
      world_size * (std::min<double>(2 * padded * n, kHeapSize + 2 * world_size * n) +
                    (layer.all_gather ? padded * row : 0) + kHeapSize) +
      padded * (2 * n + row);
  const double checking = 32 * (n + k);  // a row in float64, and copies of it
  const double host = inputs + m * row + checking;
  if (device.type == DeviceType::kCpu) return {host + ranks, 0};
  return {host, inputs + ranks};
}

}  // namespace samebits::cli
