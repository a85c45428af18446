#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <system_error>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/pipeline_report.h"
#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

struct Options {
  Pipeline pipeline;
  std::optional<Device> device;
  std::int64_t warmup = 10;
  std::int64_t iterations = 100;
  std::optional<std::string> output_file;
  bool verify = false;
  bool benchmark = false;
  bool json = false;
};

void write_file(const std::string& path, std::string_view text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << text;
  file.close();
  if (file) return;
  throw Error(
      formatted("cannot write {}: {}", in_quotes(path), std::generic_category().message(errno)));
}

// Before the run, and without touching an earlier report. A pipe would take this for the report.
void check_writable(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_fifo(path, ignored)) return;
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  write_file(path, "", std::ios::app);
  if (!existed) std::filesystem::remove(path, ignored);
}

void run(const Options& options) {
  const Pipeline& pipeline = options.pipeline;
  const DeviceInfo device = chosen_device(options.device);
  pipeline.footprint(device.device)
      .check(formatted("M={}, N={} at world size {}", pipeline.m, pipeline.n, pipeline.world_size),
             device);
  if (options.output_file) check_writable(*options.output_file);
  Repeats repeats;
  if (options.benchmark) {
    repeats = {static_cast<int>(options.warmup), static_cast<int>(options.iterations)};
  }

  const PipelineInputs inputs(pipeline);
  PipelineReport report{pipeline, device, repeats,
                        run_pipeline(pipeline, inputs, device.device, repeats), std::nullopt};
  if (options.verify) report.check = check_pipeline(pipeline, inputs, report.result.output);
  print(options.json ? to_json(report) : to_table(report));
  if (options.output_file) write_file(*options.output_file, to_json(report), std::ios::trunc);
  if (const auto failure = report.failure()) throw Error(*failure);
}

}  // namespace

void add_reduce_norm_command(CLI::App& app) {
  const auto owner = std::make_shared<Options>();
  Options& options = *owner;
  Pipeline& pipeline = options.pipeline;
  CLI::App& command = *app.add_subcommand(
      "reduce-norm", "Run reduce-scatter, RMSNorm, FP8 and all-gather, in stages and fused");
  const auto add = [&](const char* names, const char* help, std::int64_t& size, auto... limits) {
    add_size(command, names, help, size, limits...)->default_str(std::to_string(size));
  };
  constexpr int kMostPasses = std::numeric_limits<int>::max();
  add_device(command, options.device);
  add("--num_rows,--num-rows,--m", "Rows of each rank's partial sum", pipeline.m);
  add("--num_cols,--num-cols,--n", "Columns", pipeline.n);
  add("--num_ranks,--num-ranks,--world_size,--world-size", "Ranks, which share the device",
      pipeline.world_size, kMaxWorldSize);
  add_value(command, "--dtype,--datatype", "fp16|bf16|fp32", "The type of the partial sums",
            [&](const std::string& text) { pipeline.dtype = parse_any_float(text); })
      ->default_str(std::string(to_string(pipeline.dtype)));
  add_eps(command, pipeline.eps);
  add_seed(command, pipeline.seed);
  command.add_flag("--fp8_out,--fp8-out", pipeline.fp8_out,
                   "Quantize to e4m3, with a scale for each rank");
  command.add_flag("--all_gather,--all-gather", pipeline.all_gather,
                   "Gather all rows on every rank");
  add("--heap_size,--heap-size", "The most bytes that a rank sets aside for its peers",
      pipeline.heap_size);
  command.add_flag("--verify,--validate", options.verify,
                   "Compare the bits with the tree, and the values with float64");
  command.add_flag("--benchmark", options.benchmark, "Warm up, and time many passes");
  add("--warmup", "Passes before those", options.warmup, kMostPasses, 0);
  add("--iters", "Timed passes", options.iterations, kMostPasses);
  add_value(command, "--output_file,--output-file", "FILE", "Write the report there, as JSON",
            [&](const std::string& path) { options.output_file = path; });
  command.add_flag("--json", options.json, "Print JSON and nothing else");
  command.callback([owner] { run(*owner); });
}

}  // namespace samebits::cli
