#include "cli/report.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {

bool Report::same_bits() const {
  return std::ranges::all_of(
      runs, [&](const Run& run) { return run.ranks_agree && run.digest == runs.front().digest; });
}

std::optional<std::string> Report::failure() const {
  for (const Run& run : runs) {
    if (!run.ranks_agree) {
      return formatted("the {} ranks gathered different rows", run.world_size);
    }
    if (run.digest != runs.front().digest) {
      return formatted("world sizes {} and {} give different digests", runs.front().world_size,
                       run.world_size);
    }
    if (run.wrong_row) {
      return formatted("on world size {}, row {} differs from the scalar arithmetic",
                       run.world_size, *run.wrong_row);
    }
  }
  return std::nullopt;
}

std::string table_heading(const Report& report) {
  const Layer& layer = report.layer;
  std::string text = formatted("device   {} ({}, {})\n", to_string(report.device.device),
                               printable(report.device.name), report.device.instruction_set);
  text +=
      formatted("layer    {} M={} N={} K={}, {} shard{}, seed {}\n", to_string(layer.dtype),
                layer.m, layer.n, layer.k, layer.shards, layer.shards == 1 ? "" : "s", layer.seed);
  if (!report.weights.empty()) {
    text += formatted("weights  {} in {}\n", printable(report.tensor), printable(report.weights));
  }
  text += formatted("steps    linear, reduce-scatter, RMSNorm{}{}\n\n",
                    layer.fp8_out ? ", e4m3" : "", layer.all_gather ? ", all-gather" : "");
  return text + formatted("world  {:<32}  {:>8}  {:>12}{}\n", "digest", "error", "time",
                          report.verified_rows > 0 ? "  scalar" : "");
}

std::string table_line(const Report& report, const Run& run) {
  const char* verdict = report.verified_rows == 0 ? "" : run.wrong_row ? "  DIFFERS" : "  same";
  return formatted("{:>5}  {}  {:>8.2e}  {:>9.3f} ms{}\n", run.world_size, run.digest,
                   std::abs(run.error), run.milliseconds, verdict);
}

std::string table_ending(const Report& report) {
  std::string text = formatted("\nerror: relative to float64, on {} of {} rows\n",
                               report.error_rows, report.layer.m);
  text += report.repeats.timed > 1
              ? formatted("time: the median of {} passes\n", report.repeats.timed)
              : "time: one cold pass; --benchmark times warm ones\n";
  if (report.verified_rows > 0) {
    text += formatted("scalar: bits compared with the scalar arithmetic, on {} of {} rows\n",
                      report.verified_rows, report.layer.m);
  }
  if (std::ranges::any_of(report.runs, [](const Run& run) { return !std::isfinite(run.error); })) {
    text += formatted("The result is not finite: a weight is not, or a value overflows {}.\n",
                      to_string(report.layer.dtype));
  }
  if (!report.device.matches_cpu)
    text +=
        "This GPU's tensor cores round otherwise than the CPU's model, so digests may differ.\n";
  if (report.runs.size() > 1 && report.same_bits())
    text += "Every world size gives the same bits.\n";
  return text;
}

std::string to_json(const Report& report) {
  using Json = nlohmann::ordered_json;
  const Layer& layer = report.layer;
  Json runs = Json::array();
  for (const Run& run : report.runs) {
    runs.push_back({{"world_size", run.world_size},
                    {"digest", run.digest},
                    {"error", run.error},
                    {"time_ms", run.milliseconds},
                    {"verified", report.verified_rows > 0 ? Json(!run.wrong_row) : Json()}});
  }
  const bool seeded = report.weights.empty();
  const Json json = {{"runs", runs},
                     {"same_bits", report.same_bits()},
                     {"device", to_string(report.device.device)},
                     {"device_name", report.device.name},
                     {"instruction_set", report.device.instruction_set},
                     {"m", layer.m},
                     {"n", layer.n},
                     {"k", layer.k},
                     {"shards", layer.shards},
                     {"dtype", to_string(layer.dtype)},
                     {"eps", as_typed(layer.eps)},
                     {"seed", layer.seed},
                     {"fp8_out", layer.fp8_out},
                     {"all_gather", layer.all_gather},
                     {"weights", seeded ? Json() : Json(report.weights)},
                     {"tensor", seeded ? Json() : Json(report.tensor)},
                     {"error_rows", report.error_rows},
                     {"verified_rows", report.verified_rows},
                     {"timed_passes", report.repeats.timed},
                     {"version", version()}};
  // A path need not be UTF-8.
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace samebits::cli
