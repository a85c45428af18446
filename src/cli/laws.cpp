#include "cli/laws.h"

#include <map>

#include "cli/digest.h"
#include "cli/job.h"
#include "cli/seeded.h"
#include "cli/training_trial.h"
#include "core/format.h"
#include "samebits/group.h"

namespace samebits::cli {
namespace {

// The layer that `samebits run` computes by default. It holds the collectives to law 6.
constexpr std::string_view kLayerDigest = "c00a93b8ded81e646bda814cf45862ea";
// The same for exact sums and the optimizer.
constexpr std::string_view kTrainedDigest = "6722f9110739f0564f561b54a71f0460";

void compare(Verdict& verdict, std::string_view digest, std::string_view expected,
             std::string_view what, const Placement& where) {
  ++verdict.comparisons;
  if (digest != expected && verdict.broken_by.empty()) {
    verdict.broken_by = formatted("{} on {}", what, to_string(where));
  }
}

std::vector<Device> deal_ranks(const Placement& placement, std::size_t world_size) {
  std::vector<Device> devices(world_size);
  for (std::size_t rank = 0; rank < world_size; ++rank)
    devices[rank] = placement[rank % placement.size()];
  return devices;
}

std::string digest_of_rows(const std::vector<Tensor>& results, std::int64_t first = 0,
                           std::optional<std::int64_t> rows = std::nullopt) {
  std::vector<ConstView> parts;
  parts.reserve(results.size());
  for (const ConstView result : results) {
    parts.push_back(result.narrow(0, first, rows.value_or(result.shape[0])));
  }
  return digest_of(parts);
}

std::string digest_of_case(const Case& c, const Evaluation& how) {
  return digest_of_rows(evaluate(c, how));
}

bool can_run(const Case& c, Device device) {
  return !c.is_fp8_product() || device_info(device).has_fp8_products;
}

std::string layer_digest(const Layer& layer, const Placement& placement, int world_size) {
  const JobResult result = run_job(layer, make_inputs(layer, {}).on(placement.front()),
                                   deal_ranks(placement, world_size), {});
  return result.ranks_agree ? result.digest : formatted("{} ranks disagree", world_size);
}

// Each rank repeats one row of its own, so every row that any rank receives is the same sum.
std::vector<std::string> digests_of_sums(DType dtype, std::int64_t rows, Devices devices,
                                         const GroupOptions& options) {
  constexpr std::int64_t kWidth = 2048;
  const std::int64_t all_rows = std::ssize(devices) * rows;
  std::vector<std::string> digests(all_rows);
  launch_on(
      [&](Group& group) {
        const Tensor own = seeded({1, kWidth}, dtype, group.rank(), 0);
        Tensor repeated({all_rows, kWidth}, dtype);
        for (std::int64_t row = 0; row < all_rows; ++row) {
          copy(repeated.view().narrow(0, row, 1), own, {});
        }
        const Tensor x = Tensor::copy_of(repeated, group.device(), group.stream());
        Tensor out({rows, kWidth}, dtype, group.device());
        group.reduce_scatter(out, x, group.stream());
        const Tensor sums = Tensor::copy_of(out, Device::cpu(), group.stream());
        for (std::int64_t row = 0; row < rows; ++row) {
          digests[group.rank() * rows + row] = digest_of({sums.view().narrow(0, row, 1)});
        }
      },
      devices, options);
  return digests;
}

}  // namespace

std::vector<Placement> placements(std::span<const DeviceInfo> devices) {
  std::vector<Placement> result;
  std::map<std::string, Placement> kinds;
  for (const DeviceInfo& info : devices) {
    result.push_back({info.device});
    Placement& kind = kinds[info.instruction_set];
    if (kind.size() < kMaxWorldSize) kind.push_back(info.device);
  }
  for (const auto& [name, kind] : kinds) {
    if (kind.size() > 1) result.push_back(kind);
  }
  return result;
}

std::string to_string(const Placement& placement) {
  std::string text;
  for (const Device device : placement)
    text += formatted("{}{}", text.empty() ? "" : "+", to_string(device));
  return text;
}

Verdict try_batch_law(std::span<const Case> cases, Devices devices) {
  Verdict verdict;
  for (const Device device : devices) {
    for (const Case& c : cases) {
      if (c.mixes_rows() || !can_run(c, device)) continue;
      const std::vector<Tensor> whole = evaluate(c, {device});
      for (const std::int64_t rows : {std::int64_t{1}, c.m / 2 + 1}) {
        compare(verdict, digest_of_case(c, {device, c.m - rows, rows}),
                digest_of_rows(whole, c.m - rows, rows), c.name(), {device});
      }
    }
  }
  return verdict;
}

Verdict try_rank_law(std::span<const Placement> placements) {
  Verdict verdict;
  for (const Placement& placement : placements) {
    const std::size_t world = std::max<std::size_t>(placement.size(), 4);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      const std::string expected =
          digests_of_sums(dtype, 1, deal_ranks({placement.front()}, world), {}).front();
      for (const std::int64_t rows : {1, 3, 32}) {
        // The larger messages do not fit this heap.
        for (const auto& digest :
             digests_of_sums(dtype, rows, deal_ranks(placement, world), {.heap_size = 1 << 17})) {
          compare(verdict, digest, expected, formatted("reduce_scatter {}", to_string(dtype)),
                  placement);
        }
      }
    }
  }
  return verdict;
}

Verdict try_split_law(std::span<const Placement> placements) {
  Verdict verdict;
  for (const Placement& placement : placements) {
    for (const Layer& layer :
         {Layer{.m = 67, .n = 264, .k = 1024},
          Layer{.m = 5, .n = 77, .k = 600, .shards = 6, .dtype = DType::kFloat16}}) {
      const std::string expected = layer_digest(layer, placement, 1);
      for (auto world = static_cast<int>(layer.shards); world > 1; world /= 2) {
        compare(verdict, layer_digest(layer, placement, world), expected,
                formatted("{} shards over {} ranks", layer.shards, world), placement);
      }
    }
  }
  return verdict;
}

Verdict try_fusion_law(std::span<const Case> cases, Devices devices) {
  Verdict verdict;
  for (const Device device : devices) {
    for (const Case& c : cases) {
      if (!c.is_fused() || !can_run(c, device)) continue;
      compare(verdict, digest_of_case(c, {device}),
              digest_of_case(c, {.device = device, .unfused = true}), c.name(), {device});
    }
  }
  return verdict;
}

Verdict try_training_law(std::span<const Placement> placements) {
  Verdict verdict;
  for (const Placement& placement : placements) {
    const std::string expected = trained_digest({}, deal_ranks(placement, 1));
    for (const auto& [layout, replicas] : {std::pair{TrainingLayout{5, 0, false}, 1},
                                           {{3, 9, true}, 1},
                                           {{2, 0, true}, 2},
                                           {{5, 1, false}, 3}}) {
      compare(verdict, trained_digest(layout, deal_ranks(placement, replicas)), expected,
              formatted("micro-batches of {} on {} replicas", layout.micro_batch, replicas),
              placement);
    }
  }
  return verdict;
}

Verdict try_device_law(std::span<const Case> cases, Devices devices) {
  Verdict verdict;
  for (const Case& c : cases) {
    const std::string scalar = digest_of_case(c, {std::nullopt});
    for (const Device device : devices) {
      if (!can_run(c, device)) continue;
      compare(verdict, digest_of_case(c, {device}), scalar, c.name(), {device});
    }
  }
  return verdict;
}

Verdict try_release_law(std::span<const Case> cases, Devices devices) {
  Verdict verdict;
  for (const Device device : devices) {
    for (const Case& c : cases) {
      if (!can_run(c, device)) continue;
      compare(verdict, digest_of_case(c, {device}), c.digest, c.name(), {device});
    }
    compare(verdict, layer_digest({}, {device}, 4), kLayerDigest, "the default layer", {device});
    compare(verdict, trained_digest({}, {&device, 1}), kTrainedDigest, "training", {device});
  }
  return verdict;
}

}  // namespace samebits::cli
