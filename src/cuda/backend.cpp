#include "cuda/backend.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "core/fail.h"
#include "cuda/attention.h"
#include "cuda/collective/collective_kernels.h"
#include "cuda/experts/launch.h"
#include "cuda/gemm.h"
#include "cuda/grouped_gemm.h"
#include "cuda/linear_attention/launch.h"
#include "cuda/port.h"
#include "cuda/rowwise/launch.h"
#include "cuda/sm90/gemm/launch.h"
#include "cuda/training/launch.h"

namespace samebits::gpu {
namespace {

constexpr int kOldestMajor = 8;

// SAMEBITS_PORTABLE=1 has a Hopper run the kernels of other GPUs, so that it can test them.
bool is_portable_asked_for() {
  const char* setting = std::getenv("SAMEBITS_PORTABLE");
  const std::string_view value = setting == nullptr ? "" : setting;
  if (value != "" && value != "0" && value != "1") {
    fail("SAMEBITS_PORTABLE", "it has to be 0 or 1, or unset");
  }
  return value == "1";
}

Gpu describe(int index, bool is_portable) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cuda");
  int memory_kilohertz = 0;
  check(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, index), "cuda");
  Gpu gpu{.index = index,
          .name = properties.name,
          .uuid = std::bit_cast<decltype(Gpu::uuid)>(properties.uuid),
          .major = properties.major,
          .minor = properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .shared_memory = static_cast<int>(properties.sharedMemPerBlockOptin),
          .memory_bytes_per_second = 2e3 * memory_kilohertz * properties.memoryBusWidth / 8};
  if (gpu.major < kOldestMajor) {
    fail(to_string(Device::cuda(index)), "{} has compute capability {}.{}; samebits needs {}.0",
         gpu.name, gpu.major, gpu.minor, kOldestMajor);
  }
  if (is_portable && gpu.is_hopper()) gpu.major = kOldestMajor;
  const DeviceScope scope(index);
  if (gpu.is_hopper()) measure_clusters(gpu);
  return gpu;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : gpu_(describe(index, is_portable_asked_for())) {}

  void force_portable(bool is_forced) {
    gpu_ = describe(gpu_.index, is_forced || is_portable_asked_for());
  }

  DeviceInfo info() override {
    const DeviceScope scope(gpu_.index);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "device_info");
    return {.device = Device::cuda(gpu_.index),
            .name = gpu_.name,
            .instruction_set = gpu_.is_hopper()
                                   ? "sm_90a wgmma"
                                   : formatted("sm_{}{} mma.sync", gpu_.major, gpu_.minor),
            .processors = gpu_.multiprocessors,
            .total_memory = static_cast<std::int64_t>(total),
            .free_memory = static_cast<std::int64_t>(free),
            .has_fp8_products = gpu_.is_hopper()};
  }

  void* allocate(std::int64_t bytes) override {
    const DeviceScope scope(gpu_.index);
    return try_allocate(bytes);
  }

  void release(void* data) noexcept override {
    clean_up(gpu_.index, [&] { cudaFree(data); });
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copy");
    check(cudaStreamSynchronize(native(stream)), "copy");
  }

  void clear(void* data, std::int64_t bytes, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, native(stream)), "clear");
  }

  void make_contiguous(const CopyProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::make_contiguous(gpu_, problem, stream);
  }

  void synchronize(Stream stream) override {
    const DeviceScope scope(gpu_.index);
    check(cudaStreamSynchronize(native(stream)), "synchronize");
  }

  void gemm(const GemmProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::gemm(gpu_, problem, stream);
  }

  void gemm(const RowProblem& prepare, const GemmProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::gemm(gpu_, prepare, problem, stream);
  }

  GroupedFusions fusions(const GroupedProblem& problem) override {
    return gpu::fusions(gpu_, problem);
  }

  void grouped_gemm(const GroupedProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::grouped_gemm(gpu_, problem, stream);
  }

  void expert_step(const ExpertStep& step, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    std::visit([&](const auto& problem) { experts::run(gpu_, problem, stream); }, step);
  }

  void linear_attention_step(const LinearAttentionStep& step, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    std::visit([&](const auto& problem) { linear_attention::run(gpu_, problem, stream); }, step);
  }

  void rows(const RowProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::rows(gpu_, problem, stream);
  }

  void sum_parts(const PartsProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::sum_parts(gpu_, problem, stream);
  }

  void rope(const RopeProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::rope(gpu_, problem, stream);
  }

  void sample(const SampleProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::sample(gpu_, problem, stream);
  }

  void score(const ScoreProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::score(gpu_, problem, stream);
  }

  std::int64_t attention_workspace_bytes(const AttentionProblem& problem) override {
    return attention::workspace_bytes(gpu_, problem);
  }

  void attention(const AttentionProblem& problem, std::byte* workspace, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    attention::run(gpu_, problem, workspace, stream);
  }

  void row_gradients(const RowGradientProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::row_gradients(gpu_, problem, stream);
  }

  void embedding_gradient(const EmbeddingGradientProblem& problem, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    gpu::embedding_gradient(gpu_, problem, stream);
  }

  std::int64_t attention_gradients_workspace_bytes(const AttentionProblem& problem) override {
    return attention::gradients_workspace_bytes(problem);
  }

  void attention_gradients(const AttentionGradientProblem& problem, std::byte* workspace,
                           Stream stream) override {
    const DeviceScope scope(gpu_.index);
    attention::run(gpu_, problem, workspace, stream);
  }

  void training_step(const TrainingStep& step, Stream stream) override {
    const DeviceScope scope(gpu_.index);
    std::visit([&](const auto& problem) { training::run(gpu_, problem, stream); }, step);
  }

  std::unique_ptr<Port> open_port() override { return gpu::open_port(gpu_); }

 private:
  Gpu gpu_;
};

struct Registry {
  struct Entry {
    std::once_flag made;
    std::unique_ptr<CudaBackend> backend;
  };

  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  std::vector<Entry> entries{status == cudaSuccess ? static_cast<std::size_t>(count) : 0};
};

Registry& registry() {
  static auto* const instance = new Registry;  // a Tensor with static storage may outlive main
  return *instance;
}

std::string why_no_gpu(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver) {
    return formatted("there is no NVIDIA driver for CUDA {}", CUDART_VERSION / 1000);
  }
  return cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status);
}

}  // namespace

Backend& backend(int index) {
  auto& [count, status, entries] = registry();
  if (entries.empty()) fail(to_string(Device::cuda(index)), "no GPU: {}", why_no_gpu(status));
  if (index < 0 || index >= count) {
    fail(to_string(Device::cuda(index)), "no such GPU; there are {}, counted from 0", count);
  }
  Registry::Entry& entry = entries[index];
  std::call_once(entry.made, [&] { entry.backend = std::make_unique<CudaBackend>(index); });
  return *entry.backend;
}

void force_portable(int index, bool is_forced) {
  static_cast<CudaBackend&>(backend(index)).force_portable(is_forced);
}

std::vector<int> usable_devices() {
  std::vector<int> usable;
  for (int index = 0; index < std::ssize(registry().entries); ++index) {
    int major = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), "devices");
    if (major >= kOldestMajor) usable.push_back(index);
  }
  return usable;
}

}  // namespace samebits::gpu
