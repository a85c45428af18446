#include "cpu/backend.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/integer.h"
#include "cpu/host.h"
#include "cpu/kernels.h"
#include "cpu/port.h"
#include "cpu/targets.h"
#include "cpu/thread_pool.h"

namespace samebits::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  DeviceInfo info() override {
    const Memory bytes = memory();
    return {.device = Device::cpu(),
            .name = processor_name(),
            .instruction_set = instruction_set(),
            .processors = thread_count(),
            .total_memory = bytes.total,
            .free_memory = bytes.free,
            .has_fp8_products = true};
  }

  void* allocate(std::int64_t bytes) override {
    if (!has_room_for(bytes)) return nullptr;
    void* data = nullptr;
    return posix_memalign(&data, 256, bytes) == 0 ? data : nullptr;
  }

  void release(void* data) noexcept override { std::free(data); }

  void copy(void* to, const void* from, std::int64_t bytes, Stream) override {
    std::memmove(to, from, bytes);
  }

  void clear(void* data, std::int64_t bytes, Stream) override {
    std::fill_n(static_cast<std::byte*>(data), bytes, std::byte{});
  }

  void make_contiguous(const CopyProblem& p, Stream) override {
    const std::int64_t size = size_of(p.dtype);
    auto* to = static_cast<std::byte*>(p.to);
    for (std::int64_t row = 0; row < p.rows.count; ++row) {
      const auto* from = static_cast<const std::byte*>(p.from) + p.rows.offsets(row).of[0] * size;
      for (std::int64_t i = 0; i < p.width; ++i)
        to = std::copy_n(from + i * p.stride * size, size, to);
    }
  }

  void synchronize(Stream) override {}

  void gemm(const GemmProblem& problem, Stream) override { cpu::gemm(problem); }
  void gemm(const RowProblem& prepare, const GemmProblem& problem, Stream) override {
    cpu::rows(prepare);
    cpu::gemm(problem);
  }
  GroupedFusions fusions(const GroupedProblem&) override { return {}; }
  void grouped_gemm(const GroupedProblem& problem, Stream) override { cpu::grouped_gemm(problem); }
  void expert_step(const ExpertStep& step, Stream) override { cpu::expert_step(step); }
  void linear_attention_step(const LinearAttentionStep& step, Stream) override {
    cpu::linear_attention_step(step);
  }
  void rows(const RowProblem& problem, Stream) override { cpu::rows(problem); }
  void sum_parts(const PartsProblem& problem, Stream) override { cpu::sum_parts(problem); }
  void rope(const RopeProblem& problem, Stream) override { cpu::rope(problem); }
  void sample(const SampleProblem& problem, Stream) override { cpu::sample(problem); }
  void score(const ScoreProblem& problem, Stream) override { cpu::score(problem); }
  std::int64_t attention_workspace_bytes(const AttentionProblem&) override { return 0; }
  void attention(const AttentionProblem& problem, std::byte*, Stream) override {
    cpu::attention(problem);
  }

  void row_gradients(const RowGradientProblem& problem, Stream) override {
    cpu::row_gradients(problem);
  }
  void embedding_gradient(const EmbeddingGradientProblem& problem, Stream) override {
    cpu::embedding_gradient(problem);
  }
  std::int64_t attention_gradients_workspace_bytes(const AttentionProblem&) override { return 0; }
  void attention_gradients(const AttentionGradientProblem& problem, std::byte*, Stream) override {
    cpu::attention_gradients(problem);
  }
  void training_step(const TrainingStep& step, Stream) override { cpu::training_step(step); }

  std::unique_ptr<Port> open_port() override { return cpu::open_port(); }
};

}  // namespace

Backend& backend() {
  static auto* const instance = new CpuBackend;  // a Tensor with static storage may outlive main
  return *instance;
}

}  // namespace samebits::cpu
