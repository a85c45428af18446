#include <bit>
#include <memory>

#include "cli/checkpoint.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/oracle.h"
#include "cli/report.h"
#include "cli/text.h"
#include "core/format.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

struct RunOptions {
  Layer layer;
  std::optional<std::int64_t> n;  // if given
  std::optional<std::int64_t> k;
  std::optional<Device> device;
  std::vector<int> world_sizes;  // if given
  std::string weights;
  std::string tensor;
  bool has_weights = false;
  bool has_tensor = false;
  bool verify = false;
  bool benchmark = false;
  bool json = false;
};

ConstView stored_weight(Checkpoint& file, const RunOptions& options) {
  const ConstView weight = file.tensor(options.tensor);
  const std::string name = in_quotes(options.tensor);
  if (weight.dtype == DType::kFloat8E4M3) {
    throw Error(formatted("{} has dtype \"F8_E4M3\"; expected BF16, F16 or F32", name));
  }
  if (weight.rank() != 2 || weight.count() == 0) {
    throw Error(formatted("{} has shape {}; a weight is a matrix [N, K] that is not empty", name,
                          to_string(weight.shape)));
  }
  if (options.n.value_or(weight.shape[0]) != weight.shape[0] ||
      options.k.value_or(weight.shape[1]) != weight.shape[1]) {
    throw Error(formatted("{} sets N={} and K={}; leave out --n and --k", name, weight.shape[0],
                          weight.shape[1]));
  }
  return weight;
}

// 1, 2, 4 and 8 if the shards allow those, and otherwise every world that they do.
std::vector<int> default_worlds(const Layer& layer) {
  const bool allows_eight =
      layer.shards % 8 == 0 && std::has_single_bit<std::uint64_t>(layer.shards);
  std::vector<int> worlds = {1};
  for (int world = 2; world <= (allows_eight ? 8 : kMaxWorldSize); ++world) {
    if (layer.shards % world == 0 && std::has_single_bit<std::uint64_t>(layer.shards / world))
      worlds.push_back(world);
  }
  return worlds;
}

void run(const RunOptions& options) {
  Report report;
  Layer& layer = report.layer = options.layer;
  std::optional<Checkpoint> file;
  std::optional<ConstView> stored;
  if (options.has_weights) file.emplace(options.weights);
  if (file && !options.has_tensor) return print(options.json ? file->to_json() : file->to_table());
  if (file) stored = stored_weight(*file, options);
  layer.n = stored ? stored->shape[0] : options.n.value_or(layer.n);
  layer.k = stored ? stored->shape[1] : options.k.value_or(layer.k);
  const std::vector<int> worlds =
      options.world_sizes.empty() ? default_worlds(layer) : options.world_sizes;
  for (const int world_size : worlds) shards_per_rank(layer.k, layer.shards, world_size);
  report.device = chosen_device(options.device);
  const int largest = std::ranges::max(worlds);
  footprint(layer, largest, report.device.device)
      .check(formatted("M={}, N={}, K={} at world size {}", layer.m, layer.n, layer.k, largest),
             report.device);
  report.weights = options.weights;
  report.tensor = options.tensor;
  if (options.benchmark) report.repeats = {.warmup = 2, .timed = 11};

  const Inputs inputs = make_inputs(layer, stored);
  std::optional<Inputs> on_gpu;
  if (report.device.device.type == DeviceType::kCuda) on_gpu = inputs.on(report.device.device);
  const Float64Oracle exact(layer, inputs);
  report.error_rows = exact.rows();
  std::optional<ScalarOracle> scalar;
  if (options.verify) report.verified_rows = scalar.emplace(layer, inputs).rows();

  if (!options.json) print(table_heading(report));
  for (const int world_size : worlds) {
    const JobResult result = run_job(layer, on_gpu ? *on_gpu : inputs, world_size, report.repeats);
    report.runs.push_back(
        {.world_size = world_size,
         .digest = result.digest,
         .ranks_agree = result.ranks_agree,
         .error = exact.error(result.output),
         .milliseconds = result.milliseconds,
         .wrong_row = scalar ? scalar->first_difference(result.output) : std::nullopt});
    if (!options.json) print(table_line(report, report.runs.back()));
  }
  print(options.json ? to_json(report) : table_ending(report));
  if (const auto failure = report.failure()) throw Error(*failure);
}

void add_layer_flags(CLI::App& command, RunOptions& options) {
  Layer& layer = options.layer;
  add_size(command, "--m", "Rows (tokens)", layer.m)->default_str(std::to_string(layer.m));
  add_size(command, "--n", "Output features", options.n)->default_str(std::to_string(layer.n));
  add_size(command, "--k", "Input features, which the ranks divide", options.k)
      ->default_str(std::to_string(layer.k));
  add_size(command, "--shards", "Slices of K; the digest depends on it", layer.shards, kMaxShards)
      ->default_str(std::to_string(layer.shards));
  add_value(command, "--dtype", "bf16|fp16", "The type of the inputs and partial sums",
            [&](const std::string& text) { layer.dtype = parse_dtype(text); })
      ->default_str(std::string(to_string(layer.dtype)));
  add_eps(command, layer.eps);
  add_seed(command, layer.seed);
  command.add_flag("--fp8_out,--fp8-out,!--no-fp8_out,!--no_fp8_out,!--no-fp8-out", layer.fp8_out,
                   "Quantize each row to e4m3 (on by default)");
  command.add_flag("--all_gather,--all-gather,!--no-all_gather,!--no_all_gather,!--no-all-gather",
                   layer.all_gather, "Gather all rows on every rank (on by default)");
}

}  // namespace

void add_run_command(CLI::App& app) {
  const auto owner = std::make_shared<RunOptions>();
  RunOptions& options = *owner;
  CLI::App& command = *app.add_subcommand(
      "run", "Run one tensor-parallel layer on several world sizes and compare the bits");
  add_device(command, options.device);
  command
      .add_option_function<std::vector<std::string>>(
          "--world_size,--world-size",
          [&](const std::vector<std::string>& texts) {
            options.world_sizes.clear();
            for (const std::string& text : texts) {
              options.world_sizes.push_back(
                  static_cast<int>(parse_integer("--world_size", text, 1, kMaxWorldSize)));
            }
          },
          "The numbers of ranks to try (default: those that --shards allows)")
      ->delimiter(',')
      ->type_name("INT,...");
  add_layer_flags(command, options);
  CLI::Option* weights = command
                             .add_option("--weights", options.weights,
                                         "A model's folder, its index.json or a safetensors file")
                             ->type_name("PATH");
  CLI::Option* tensor =
      command
          .add_option("--tensor", options.tensor,
                      "The weight's name, which sets N and K (default: list the names)")
          ->type_name("NAME");
  tensor->needs(weights);
  command.add_flag("--verify", options.verify, "Compare the bits with the scalar arithmetic");
  command.add_flag("--benchmark", options.benchmark, "Warm up, and time the median of many passes");
  command.add_flag("--json", options.json, "Print JSON and nothing else");
  command.callback([owner, weights, tensor] {
    owner->has_tensor = tensor->count() > 0;
    owner->has_weights = weights->count() > 0;
    run(*owner);
  });
}

}  // namespace samebits::cli
