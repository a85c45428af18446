#include "cli/pipeline.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <mutex>

#include "cli/digest.h"
#include "cli/seeded.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

// The most that a group takes of its heap_size if it holds no tensors.
constexpr double kLargestHeap = 65 << 20;

// What one rank holds and does.
class Rank {
 public:
  Rank(Group& group, const Pipeline& pipeline, const PipelineInputs& inputs)
      : group_(group),
        p_(pipeline),
        x_(inputs.partials[group.rank()]),
        weight_(Tensor::copy_of(inputs.norm_weight, group.device(), group.stream())),
        summed_({p_.shard_rows(), p_.n}, p_.dtype, group.device()),
        normalized_({p_.fp8_out ? p_.shard_rows() : 0, p_.n}, p_.dtype, group.device()),
        own_(p_, 1, group.device()),
        gathered_(p_, p_.all_gather ? p_.world_size : 0, group.device()),
        fused_(p_, p_.all_gather ? p_.world_size : 1, group.device()) {
    if (group.device() != x_.device) {
      x_ = x_on_gpu_.emplace(Tensor::copy_of(x_, group.device(), group.stream()));
    }
    const auto scheme = p_.fp8_out ? std::optional(Scheme::kTensor) : std::nullopt;
    workspace_.emplace(Dims{group.reduce_scatter_norm_workspace_bytes(x_, scheme, p_.all_gather)},
                       DType::kFloat8E4M3, group.device());
  }

  void run(Stage stage) {
    const Stream stream = group_.stream();
    if (stage == kFused) return run_fused();
    const auto wants = [&](Stage one) { return (stage == one || stage == kTotal) && p_.has(one); };
    if (wants(kReduceScatter)) group_.reduce_scatter(summed_, x_, stream);
    if (wants(kNorm)) {
      rms_norm(p_.fp8_out ? normalized_ : own_.data, summed_, stream, {weight_.view(), p_.eps});
    }
    if (wants(kQuant)) quantize({own_.data, own_.scale, Scheme::kTensor}, normalized_, stream);
    if (wants(kAllGather)) {
      group_.all_gather(gathered_.data, own_.data, stream);
      if (p_.fp8_out) group_.all_gather(gathered_.scale, own_.scale, stream);
    }
  }

  void copy_shard(Shards& whole) const {
    const std::int64_t rows = p_.shard_rows();
    copy(whole.data.view().narrow(0, group_.rank() * rows, rows), own_.data, group_.stream());
    if (!p_.fp8_out) return;
    copy(whole.scale.view().narrow(0, group_.rank(), 1), own_.scale, group_.stream());
  }

  // `whole` is the digest of all ranks' shards.
  bool agrees_with(const std::string& whole) const {
    if (!p_.all_gather) return digest(fused_, p_.shard_rows()) == digest(own_, p_.shard_rows());
    return digest(gathered_, p_.m) == whole && digest(fused_, p_.m) == whole;
  }

 private:
  void run_fused() {
    const ReduceNormOptions options{.weight = weight_.view(),
                                    .eps = p_.eps,
                                    .gather = p_.all_gather,
                                    .workspace = workspace_->bytes()};
    const View data = fused_.data.view().narrow(0, 0, p_.all_gather ? p_.m : p_.shard_rows());
    if (!p_.fp8_out) return group_.reduce_scatter_norm(data, x_, group_.stream(), options);
    group_.reduce_scatter_norm({data, fused_.scale, Scheme::kTensor}, x_, group_.stream(), options);
  }

  std::string digest(const Shards& shards, std::int64_t rows) const {
    return digest_of({Tensor::copy_of(shards.data.view().narrow(0, 0, rows), {}, group_.stream()),
                      Tensor::copy_of(shards.scale, {}, group_.stream())});
  }

  Group& group_;
  const Pipeline& p_;
  std::optional<Tensor> x_on_gpu_;
  ConstView x_;
  Tensor weight_;
  Tensor summed_;
  Tensor normalized_;
  Shards own_;
  Shards gathered_;
  Shards fused_;
  std::optional<Tensor> workspace_;
};

// From when this rank is ready to when all have finished.
double mean_milliseconds(Group& group, Rank& rank, Stage stage, const Repeats& repeats) {
  for (int pass = 0; pass < repeats.warmup; ++pass) rank.run(stage);
  group.synchronize();
  const auto ready = std::chrono::steady_clock::now();
  group.barrier();
  for (int pass = 0; pass < repeats.timed; ++pass) rank.run(stage);
  group.barrier();
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - ready;
  return taken.count() / repeats.timed;
}

}  // namespace

double Pipeline::bytes_moved(Stage stage) const {
  if (!has(stage)) return 0;
  const double shard = static_cast<double>(shard_rows()) * static_cast<double>(n);
  const auto ranks = static_cast<double>(world_size);
  const auto size = static_cast<double>(size_of(dtype));
  switch (stage) {
    case kReduceScatter:
      return (ranks + 1) * shard * size;
    case kNorm:
      return 2 * shard * size;
    case kQuant:
      return shard * (size + 1);
    case kAllGather:
      return 2 * ranks * shard * static_cast<double>(size_of(out_dtype()));
    default:
      return bytes_moved(kReduceScatter) + bytes_moved(kNorm) + bytes_moved(kQuant) +
             bytes_moved(kAllGather);
  }
}

Footprint Pipeline::footprint(Device device) const {
  const auto ranks = static_cast<double>(world_size);
  const double values = (static_cast<double>(m) + ranks) * static_cast<double>(n);
  const double plain = values * static_cast<double>(size_of(dtype));
  const double out = values * static_cast<double>(size_of(out_dtype()));
  const double held = 3 * plain + out * (1 + (all_gather ? 2 * ranks : 1)) +
                      ranks * std::min(static_cast<double>(heap_size), kLargestHeap);
  const double checking = plain + 3 * out + ranks * 32 * static_cast<double>(n);
  const double host = ranks * plain + checking;
  if (device.type == DeviceType::kCpu) return {host + held, 0};
  return {host, ranks * plain + held};
}

PipelineInputs::PipelineInputs(const Pipeline& p)
    : norm_weight(seeded({p.n}, p.dtype, split_mix(p.seed, 0), -3, 1.0F)) {
  std::vector<std::future<Tensor>> made;
  made.reserve(p.world_size);
  for (int rank = 0; rank < p.world_size; ++rank) {
    made.push_back(std::async(
        [&p, rank] { return seeded({p.m, p.n}, p.dtype, split_mix(p.seed, 1 + rank), 0); }));
  }
  for (auto& partial : made) partials.push_back(partial.get());
}

Shards::Shards(const Pipeline& p, std::int64_t ranks, Device device)
    : data({ranks * p.shard_rows(), p.n}, p.out_dtype(), device),
      scale({p.fp8_out ? ranks : 0}, DType::kFloat32, device) {}

PipelineResult run_pipeline(const Pipeline& pipeline, const PipelineInputs& inputs, Device device,
                            const Repeats& repeats) {
  PipelineResult result{Shards(pipeline, pipeline.world_size), "", true, {}};
  std::mutex mutex;
  launch(
      [&](Group& group) {
        Rank rank(group, pipeline, inputs);
        for (const Stage stage : {kReduceScatter, kNorm, kQuant, kAllGather, kTotal, kFused}) {
          if (!pipeline.has(stage)) continue;
          const double own = mean_milliseconds(group, rank, stage, repeats);
          // The rank that was ready last waited for nobody.
          const std::lock_guard lock(mutex);
          result.milliseconds[stage] = std::min(result.milliseconds[stage].value_or(own), own);
        }
        rank.copy_shard(result.output);
        group.barrier();
        const std::lock_guard lock(mutex);
        if (result.digest.empty()) {
          result.digest =
              digest_of({result.output.data.view().narrow(0, 0, pipeline.m), result.output.scale});
        }
        result.same_bits &= rank.agrees_with(result.digest);
      },
      static_cast<int>(pipeline.world_size), {.device = device, .heap_size = pipeline.heap_size});
  return result;
}

}  // namespace samebits::cli
