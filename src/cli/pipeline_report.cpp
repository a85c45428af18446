#include "cli/pipeline_report.h"

#include <nlohmann/json.hpp>

#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

constexpr std::pair<Stage, std::string_view> kNames[] = {
    {kReduceScatter, "reduce_scatter"}, {kNorm, "rmsnorm"}, {kQuant, "quant"},
    {kAllGather, "all_gather"},         {kTotal, "total"},  {kFused, "fused"}};

double gigabytes_a_second(const Pipeline& pipeline, Stage stage, double milliseconds) {
  return pipeline.bytes_moved(stage) / milliseconds / 1e6;
}

}  // namespace

std::optional<std::string> PipelineReport::failure() const {
  if (!result.same_bits) return "the fused kernel, the stages and the ranks do not all agree";
  if (!check || !check->wrong_rank) return std::nullopt;
  return formatted("the rows of rank {} differ from the scalar arithmetic", *check->wrong_rank);
}

std::string to_table(const PipelineReport& report) {
  const Pipeline& p = report.pipeline;
  std::string text = formatted("device   {} ({}, {})\n", to_string(report.device.device),
                               printable(report.device.name), report.device.instruction_set);
  text += formatted("input    {} M={} N={}, world size {}, seed {}\n", to_string(p.dtype), p.m, p.n,
                    p.world_size, p.seed);
  text += formatted("digest   {}\n\n", report.result.digest);
  text += formatted("{:<14}  {:>12}  {:>14}\n", "stage", "time", "for one rank");
  for (const auto& [stage, name] : kNames) {
    if (const auto& time = report.result.milliseconds[stage]) {
      text += formatted("{:<14}  {:>9.3f} ms  {:>9.1f} GB/s\n", name, *time,
                        gigabytes_a_second(p, stage, *time));
    }
  }
  text += report.repeats.timed > 1 || report.repeats.warmup > 0
              ? formatted("\ntime: the mean of {} passes", report.repeats.timed)
              : "\ntime: one cold pass; --benchmark times warm ones";
  text += ". All ranks share the device.\n";
  if (report.check) text += formatted("error: {:.2e}, relative to float64\n", report.check->error);
  if (report.failure()) return text;
  return text +
         (report.check ? "Fused, in stages and in the scalar arithmetic" : "Fused and in stages") +
         ", the bits are the same.\n";
}

std::string to_json(const PipelineReport& report) {
  using Json = nlohmann::ordered_json;
  const Pipeline& p = report.pipeline;
  Json json = {{"M", p.m},
               {"N", p.n},
               {"M_shard", p.shard_rows()},
               {"world_size", p.world_size},
               {"dtype", to_string(p.dtype)},
               {"fp8_out", p.fp8_out},
               {"all_gather", p.all_gather}};
  for (const auto& [stage, name] : kNames) {
    const auto& time = report.result.milliseconds[stage];
    json[formatted("{}_time_ms", name)] = time ? Json(*time) : Json();
    json[formatted("{}_bandwidth_gb_s", name)] =
        time ? Json(gigabytes_a_second(p, stage, *time)) : Json();
  }
  const auto& check = report.check;
  json.update({{"digest", report.result.digest},
               {"same_bits", report.result.same_bits},
               {"verified", check ? Json(!check->wrong_rank) : Json()},
               {"error", check ? Json(check->error) : Json()},
               {"timed_passes", report.repeats.timed},
               {"eps", as_typed(p.eps)},
               {"seed", p.seed},
               {"device", to_string(report.device.device)},
               {"device_name", report.device.name},
               {"instruction_set", report.device.instruction_set},
               {"version", version()}});
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace samebits::cli
