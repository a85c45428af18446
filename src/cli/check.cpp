#include "cli/check.h"

#include <fmt/ranges.h>

#include "cli/laws.h"
#include "cli/text.h"
#include "core/format.h"
#include "samebits/group.h"

namespace samebits::cli {
namespace {

struct Law {
  std::string_view name;
  std::string places;
  std::string_view trial;
  std::function<Verdict()> run;
};

template <class Place>
std::string listed(const std::vector<Place>& places) {
  std::vector<std::string> names;
  names.reserve(places.size());
  for (const Place& place : places) names.push_back(to_string(place));
  return formatted("{}", fmt::join(names, ", "));
}

// One law's error must not hide what holds of the others.
Verdict verdict_of(const Law& law) {
  try {
    return law.run();
  } catch (const Error& error) {
    return {.broken_by = formatted("an error: {}", printable(error.what()))};
  }
}

std::string outcome(const Law& law, const Verdict& verdict) {
  if (law.places.empty()) return "not promised on a GPU other than Hopper";
  if (!verdict.broken_by.empty()) return "BROKEN by " + verdict.broken_by;
  return formatted("holds on {}: {} ({} comparisons)", law.places, law.trial, verdict.comparisons);
}

// Why these GPUs' ranks cannot share a heap, if they cannot.
std::optional<std::string> obstacle(const Placement& placement) {
  try {
    if (placement.size() > 1) launch_on([](Group&) {}, placement, {.heap_size = 1 << 17});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNoPeerAccess) return printable(error.what());
  }
  return std::nullopt;
}

}  // namespace

void check_laws(const std::vector<Device>& devices,
                const std::function<void(std::string_view)>& say) {
  std::vector<DeviceInfo> infos;
  std::vector<Device> exact;
  std::string left_out;
  for (const Device device : devices) {
    const DeviceInfo& info = infos.emplace_back(device_info(device));
    if (info.matches_cpu) {
      exact.push_back(device);
    } else {
      left_out += formatted(
          "not tried on {}: laws 5 and 6, as its tensor cores were measured to round otherwise "
          "than the CPU's model\n",
          to_string(device));
    }
    if (!info.has_fp8_products) {
      left_out +=
          formatted("not tried on {}: FP8 products, which need a Hopper GPU\n", to_string(device));
    }
  }
  std::vector<Placement> worlds;
  for (const Placement& placement : placements(infos)) {
    if (const auto reason = obstacle(placement)) {
      left_out += formatted("not tried on {}: {}\n", to_string(placement), *reason);
    } else {
      worlds.push_back(placement);
    }
  }

  const auto cases = stored_cases();
  const Law laws[] = {{"batch", listed(devices), "rows alone and batched",
                       [&] { return try_batch_law(cases, devices); }},
                      {"rank", listed(worlds), "sums on every rank, at several sizes",
                       [&] { return try_rank_law(worlds); }},
                      {"split", listed(worlds), "a layer on several world sizes",
                       [&] { return try_split_law(worlds); }},
                      {"fusion", listed(devices), "fused steps and separate ones",
                       [&] { return try_fusion_law(cases, devices); }},
                      {"device", listed(exact), "the kernels and the scalar arithmetic",
                       [&] { return try_device_law(cases, exact); }},
                      {"release", listed(exact), "the kernels and the stored digests",
                       [&] { return try_release_law(cases, exact); }},
                      {"training", listed(worlds), "a layer trained in several layouts",
                       [&] { return try_training_law(worlds); }}};
  int number = 0;
  int broken = 0;
  for (const Law& law : laws) {
    const Verdict verdict = verdict_of(law);
    broken += verdict.broken_by.empty() ? 0 : 1;
    say(formatted("law {} {:<8} {}\n", ++number, law.name, outcome(law, verdict)));
  }
  say(left_out);
  if (broken > 0) throw Error(formatted("{} of the {} laws do not hold here", broken, number));
}

}  // namespace samebits::cli
