#include "cost_model/sweep.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <optional>
#include <random>

#include "cli/seeded.h"
#include "core/fail.h"
#include "cuda/gemm.h"
#include "samebits/samebits.h"

namespace samebits::cost_model {
namespace {

constexpr std::string_view kOp = "sweep";
constexpr DType kType = DType::kBFloat16;

struct Layer {
  const char* name;
  std::int64_t n;
  std::int64_t k;
  bool is_held_out = false;
};

// None is among the layers of the GEMM benchmarks. The held-out ones are spread out, so that a
// sweep that is cut short still has some.
constexpr Layer kLayers[] = {
    {"Qwen3-14B qkv", 7168, 5120},     {"Qwen3-32B qkv, 1 of 8 ranks", 1280, 5120},
    {"Qwen3-4B o", 2560, 4096, true},  {"Qwen3-0.6B qkv", 4096, 1024},
    {"Qwen3-8B down", 4096, 12288},    {"Qwen3-1.7B gate_up", 12288, 2048, true},
    {"Llama-3.2-1B qkv", 3072, 2048},  {"Qwen3-8B gate_up", 24576, 4096},
    {"Qwen3-32B o", 5120, 8192, true}, {"Llama-3.2-3B o", 3072, 3072},
    {"Qwen3-1.7B down", 2048, 6144},   {"Qwen3-0.6B gate_up", 6144, 1024},
};

// Between them these reach every table. An operand without a scheme is bf16.
struct Schemes {
  std::optional<Scheme> x;
  std::optional<Scheme> weight;
};
constexpr Schemes kSchemes[] = {{},
                                {Scheme::kToken, Scheme::kToken},
                                {Scheme::kGroup, Scheme::kBlock},
                                {Scheme::kGroup, Scheme::kGroup},
                                {Scheme::kMxfp8, Scheme::kMxfp8}};

// Calls take copies of a weight in turn, so that each comes from memory as it would in a model.
constexpr std::int64_t kRotatedBytes = 200'000'000;
// A plan that is estimated at more than this many times the best is never a close call.
constexpr double kWorstEstimate = 1.8;
constexpr double kGraphSeconds = 200e-6;  // that a graph runs for, if there are enough copies
constexpr double kCaptureSeconds = 300e-6;
constexpr int kRounds = 3;

// A PlanChooser has no state of its own. This one also notes what it was asked.
struct Forced {
  std::optional<gpu::GemmPlan> plan;
  gpu::Gpu gpu;
  GemmProblem problem;
} forced;

gpu::GemmPlan forced_plan(const gpu::Gpu& gpu, const GemmProblem& problem) {
  forced.gpu = gpu;
  forced.problem = problem;
  return forced.plan ? *forced.plan : gpu::choose_plan(gpu, problem);
}

template <class T>
std::shared_ptr<T> create(cudaError_t (*destroy)(T*), const auto& make) {
  T* handle = nullptr;
  gpu::check(make(&handle), kOp);
  return {handle, destroy};
}

using Graph = std::shared_ptr<CUgraphExec_st>;

Graph capture(const std::function<void(int)>& call, int calls, cudaStream_t stream) {
  call(0);  // loads the kernel, which cannot be done during a capture
  gpu::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), kOp);
  for (int i = 0; i < calls; ++i) call(i);
  const auto graph =
      create(cudaGraphDestroy, [&](auto* to) { return cudaStreamEndCapture(stream, to); });
  return create(cudaGraphExecDestroy,
                [&](auto* to) { return cudaGraphInstantiate(to, graph.get(), 0); });
}

// Each one's median time. They take turns in a random order, since the clock follows the power.
std::vector<double> seconds_of(const std::vector<Graph>& graphs, cudaStream_t stream) {
  static std::mt19937 random;
  std::vector<std::size_t> order(graphs.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<std::shared_ptr<CUevent_st>> marks(2 * graphs.size());
  for (auto& mark : marks) mark = create(cudaEventDestroy, cudaEventCreate);
  std::vector<std::array<float, kRounds>> milliseconds(graphs.size());
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const std::size_t i : order) {
      for (const std::size_t mark : {2 * i, 2 * i + 1}) {  // the first replay warms up
        gpu::check(cudaGraphLaunch(graphs[i].get(), stream), kOp);
        gpu::check(cudaEventRecord(marks[mark].get(), stream), kOp);
      }
    }
    gpu::check(cudaStreamSynchronize(stream), kOp);
    for (const std::size_t i : order) {
      gpu::check(
          cudaEventElapsedTime(&milliseconds[i][round], marks[2 * i].get(), marks[2 * i + 1].get()),
          kOp);
    }
  }
  std::vector<double> seconds;
  for (auto& rounds : milliseconds) {
    std::ranges::sort(rounds);
    seconds.push_back(rounds[kRounds / 2] * 1e-3);
  }
  return seconds;
}

// A matrix of random values on the GPU. Zeros would draw less power, and so run at a higher clock.
class Operand {
 public:
  Operand(std::int64_t rows, std::int64_t k, std::optional<Scheme> scheme, Stream stream)
      : plain_({rows, k}, kType, Device::cuda()), scheme_(scheme) {
    constexpr std::int64_t kPeriod = 1 << 22;
    static const Tensor kValues =
        Tensor::copy_of(cli::seeded({kPeriod}, kType, 1, -3), Device::cuda(), stream);
    const View flat{plain_.view().data, kType, Device::cuda(), {rows * k}};
    for (std::int64_t done = 0; done < flat.count(); done += kPeriod) {
      const std::int64_t count = std::min(kPeriod, flat.count() - done);
      copy(flat.narrow(0, done, count), kValues.view().narrow(0, 0, count), stream);
    }
    if (!scheme) return;
    data_.emplace(Dims{rows, k}, DType::kFloat8E4M3, Device::cuda());
    scale_.emplace(scale_shape({rows, k}, *scheme), scale_dtype(*scheme), Device::cuda());
    quantize({data_->view(), scale_->view(), *scheme}, plain_, stream);
  }

  bool is_quantized() const { return scheme_.has_value(); }
  ConstView plain(std::int64_t first, std::int64_t rows) const {
    return plain_.view().narrow(0, first, rows);
  }
  ConstQuantizedView quantized(std::int64_t first, std::int64_t rows) const {
    return ConstQuantizedView{data_->view(), scale_->view(), *scheme_}.narrow(0, first, rows);
  }

 private:
  Tensor plain_;
  std::optional<Scheme> scheme_;
  std::optional<Tensor> data_;
  std::optional<Tensor> scale_;
};

// The plan that the model picks, and its rivals at growing steps down the model's ranking.
std::vector<gpu::GemmPlan> plans_to_time(const gpu::Gpu& gpu, const GemmProblem& problem,
                                         int most) {
  const auto estimate = [&](const auto& plan) { return gpu::estimate_cycles(gpu, problem, plan); };
  std::vector<gpu::GemmPlan> ranked = gpu::candidate_plans(gpu, problem);
  std::erase_if(ranked,
                [](const auto& plan) { return plan.kernel != gpu::GemmPlan::Kernel::kWgmma; });
  if (ranked.empty()) fail(kOp, "{} cannot run the wgmma kernel; use a Hopper GPU", gpu.name);
  std::ranges::sort(ranked, {}, estimate);
  const double limit = kWorstEstimate * estimate(ranked.front());
  std::erase_if(ranked, [&](const auto& plan) { return estimate(plan) > limit; });
  std::vector<gpu::GemmPlan> plans(std::min<std::size_t>(most, ranked.size()));
  const std::size_t skipped = ranked.size() - plans.size();
  for (std::size_t i = 0; i < plans.size(); ++i) {
    plans[i] = ranked[i + skipped * i * i / (plans.size() * plans.size())];
  }
  return plans;
}

// One layer's weights in one format.
class Bench {
 public:
  Bench(const Layer& layer, const Schemes& schemes, Stream stream)
      : layer_(layer),
        x_scheme_(schemes.x),
        stream_(stream),
        copies_(greater(ceil_div(kRotatedBytes, layer.n * layer.k * (schemes.weight ? 1 : 2)), 2)),
        weights_(copies_ * layer.n, layer.k, schemes.weight, stream) {}

  Case time(std::int64_t m, std::int64_t shards, double seconds) const {
    const std::int64_t n = layer_.n;
    const Operand x(m, layer_.k, x_scheme_, stream_);
    Tensor out({m, n}, kType, Device::cuda());
    // Enough for MXFP8's x in bf16.
    Tensor workspace({2 * m, layer_.k}, kType, Device::cuda());
    const auto call = [&](int copy) {
      if (!x.is_quantized()) {
        return linear(out, x.plain(0, m), weights_.plain(copy * n, n), stream_, {.shards = shards});
      }
      linear(out, x.quantized(0, m), weights_.quantized(copy * n, n), stream_,
             {.shards = shards, .workspace = workspace.bytes()});
    };
    forced.plan.reset();
    call(0);
    Case result{forced.problem, layer_.is_held_out, {}};
    const double call_seconds = gpu::estimate_cycles(forced.gpu, result.problem,
                                                     gpu::choose_plan(forced.gpu, result.problem)) /
                                gpu::kCyclesPerSecond;
    const int calls = std::clamp(static_cast<int>(kGraphSeconds / call_seconds), 2, copies_);
    const double plan_seconds = kCaptureSeconds + 2 * kRounds * calls * call_seconds;
    constexpr int kFewestPlans = 6;
    std::vector<Graph> graphs;
    for (const gpu::GemmPlan& plan :
         plans_to_time(forced.gpu, result.problem,
                       greater(static_cast<int>(seconds / plan_seconds), kFewestPlans))) {
      forced.plan = plan;
      result.timings.push_back({plan, 0});
      graphs.push_back(capture(call, calls, gpu::native(stream_)));
    }
    const std::vector<double> times = seconds_of(graphs, gpu::native(stream_));
    for (std::size_t i = 0; i < times.size(); ++i) {
      result.timings[i].cycles = times[i] / calls * gpu::kCyclesPerSecond;
    }
    return result;
  }

 private:
  Layer layer_;
  std::optional<Scheme> x_scheme_;
  Stream stream_;
  int copies_;
  Operand weights_;
};

}  // namespace

Measurements sweep(const SweepOptions& options) {
  const auto deadline = std::chrono::steady_clock::now() + options.time_limit;
  const auto stream = create(cudaStreamDestroy, cudaStreamCreate);
  gpu::override_plans(forced_plan);
  std::vector<Case> cases;
  const auto has_time = [&] { return std::chrono::steady_clock::now() < deadline; };
  for (const Layer& layer : kLayers) {
    if (!has_time()) break;
    std::cerr << layer.name << (layer.is_held_out ? " (held out)\n" : "\n");
    for (const Schemes& schemes : kSchemes) {
      const Bench bench(layer, schemes, {stream.get()});
      // bf16 has the most plans.
      const double seconds = options.time_per_case.count() * (schemes.weight ? 1 : 4);
      for (const std::int64_t m : options.rows) {
        // A shard has to be whole groups of scales.
        for (const std::int64_t shards : {std::int64_t{1}, std::gcd(8, layer.k / kGroupColumns)}) {
          if (has_time()) cases.push_back(bench.time(m, shards, seconds));
        }
      }
    }
  }
  if (!has_time()) std::cerr << "stopped at the time limit\n";
  gpu::override_plans(nullptr);
  return {forced.gpu, std::move(cases)};
}

}  // namespace samebits::cost_model
