#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/attention_problem.h"
#include "core/copy_problem.h"
#include "core/expert_problems.h"
#include "core/gemm_problem.h"
#include "core/gradient_problem.h"
#include "core/linear_attention_step.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"
#include "core/training_step.h"
#include "samebits/device.h"

namespace samebits {

class Port;
struct PartsProblem;

// What one device does for the rest of the library. Backends live as long as the process, and any
// thread may call them.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // All but `matches_cpu`, which has to be measured.
  virtual DeviceInfo info() = 0;

  // Null if there is no room. Memory is aligned to 256 bytes.
  virtual void* allocate(std::int64_t bytes) = 0;
  virtual void release(void* data) noexcept = 0;
  // Between this device and the host, or within either. Returns when the copy is finished.
  virtual void copy(void* to, const void* from, std::int64_t bytes, Stream stream) = 0;
  virtual void clear(void* data, std::int64_t bytes, Stream stream) = 0;

  // By a kernel, and so along the path that a collective's data takes.
  virtual void make_contiguous(const CopyProblem& problem, Stream stream) = 0;

  virtual void synchronize(Stream stream) = 0;

  virtual void gemm(const GemmProblem& problem, Stream stream) = 0;
  // The same, of the x that `prepare` writes. Nothing else reads that, so its layout is free.
  virtual void gemm(const RowProblem& prepare, const GemmProblem& problem, Stream stream) = 0;
  // Of a problem whose `whole` is as it would be with both.
  virtual GroupedFusions fusions(const GroupedProblem& problem) = 0;
  virtual void grouped_gemm(const GroupedProblem& problem, Stream stream) = 0;
  virtual void expert_step(const ExpertStep& step, Stream stream) = 0;
  virtual void linear_attention_step(const LinearAttentionStep& step, Stream stream) = 0;
  virtual void rows(const RowProblem& problem, Stream stream) = 0;
  virtual void sum_parts(const PartsProblem& problem, Stream stream) = 0;
  virtual void rope(const RopeProblem& problem, Stream stream) = 0;
  virtual void sample(const SampleProblem& problem, Stream stream) = 0;
  virtual void score(const ScoreProblem& problem, Stream stream) = 0;
  virtual std::int64_t attention_workspace_bytes(const AttentionProblem& problem) = 0;
  virtual void attention(const AttentionProblem& problem, std::byte* workspace, Stream stream) = 0;

  virtual void row_gradients(const RowGradientProblem& problem, Stream stream) = 0;
  virtual void embedding_gradient(const EmbeddingGradientProblem& problem, Stream stream) = 0;
  virtual std::int64_t attention_gradients_workspace_bytes(const AttentionProblem& problem) = 0;
  virtual void attention_gradients(const AttentionGradientProblem& problem, std::byte* workspace,
                                   Stream stream) = 0;
  virtual void training_step(const TrainingStep& step, Stream stream) = 0;

  virtual std::unique_ptr<Port> open_port() = 0;
};

}  // namespace samebits
