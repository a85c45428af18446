#include <memory>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/oracle.h"
#include "cli/report.h"
#include "cli/safetensors.h"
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
  std::vector<int> world_sizes = {1, 2, 4, 8};
  std::string weights;
  std::string tensor;
  bool has_weights = false;
  bool verify = false;
  bool benchmark = false;
  bool json = false;
};

ConstView stored_weight(const Safetensors& file, const RunOptions& options) {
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

void run(const RunOptions& options) {
  Report report;
  Layer& layer = report.layer = options.layer;
  std::optional<Safetensors> file;
  std::optional<ConstView> stored;
  if (options.has_weights) stored = stored_weight(file.emplace(options.weights), options);
  layer.n = stored ? stored->shape[0] : options.n.value_or(layer.n);
  layer.k = stored ? stored->shape[1] : options.k.value_or(layer.k);
  for (const int world_size : options.world_sizes) {
    shards_per_rank(layer.k, layer.shards, world_size);
  }
  report.device = chosen_device(options.device);
  const int largest = std::ranges::max(options.world_sizes);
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
  for (const int world_size : options.world_sizes) {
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
  command.add_flag("--fp8_out,!--no-fp8_out,!--no_fp8_out", layer.fp8_out,
                   "Quantize each row to e4m3 (on by default)");
  command.add_flag("--all_gather,!--no-all_gather,!--no_all_gather", layer.all_gather,
                   "Gather all rows on every rank (on by default)");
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
          "--world_size",
          [&](const std::vector<std::string>& texts) {
            options.world_sizes.clear();
            for (const std::string& text : texts) {
              options.world_sizes.push_back(
                  static_cast<int>(parse_integer("--world_size", text, 1, kMaxWorldSize)));
            }
          },
          "The numbers of ranks to try")
      ->delimiter(',')
      ->type_name("INT,...")
      ->default_str("1,2,4,8");
  add_layer_flags(command, options);
  CLI::Option* weights =
      command.add_option("--weights", options.weights, "A safetensors file that has the weight")
          ->type_name("FILE");
  CLI::Option* tensor =
      command.add_option("--tensor", options.tensor, "The weight's name in it; sets N and K")
          ->type_name("NAME");
  weights->needs(tensor);
  tensor->needs(weights);
  command.add_flag("--verify", options.verify, "Compare the bits with the scalar arithmetic");
  command.add_flag("--benchmark", options.benchmark, "Warm up, and time the median of many passes");
  command.add_flag("--json", options.json, "Print JSON and nothing else");
  command.callback([owner, weights] {
    owner->has_weights = weights->count() > 0;
    run(*owner);
  });
}

}  // namespace samebits::cli
