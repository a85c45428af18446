// The kernels around a mixture of experts' products. Each launcher expects its GPU to be current.
#pragma once

#include "core/expert_problems.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::experts {

void run(const Gpu& gpu, const RouteProblem& problem, Stream stream);
void run(const Gpu& gpu, const SortProblem& problem, Stream stream);
void run(const Gpu& gpu, const GatherProblem& problem, Stream stream);
void run(const Gpu& gpu, const ClearProblem& problem, Stream stream);
void run(const Gpu& gpu, const CombineProblem& problem, Stream stream);
void run(const Gpu& gpu, const CombineGradientProblem& problem, Stream stream);

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * 32;

// Every kernel here begins with overlap_with_neighbours.
template <class Problem>
void launch(const Gpu& gpu, std::string_view op, void (*kernel)(Problem), std::int64_t blocks,
            const Problem& problem, Stream stream, int shared_bytes = 0) {
  launch_kernel(gpu, op,
                {.kernel = reinterpret_cast<const void*>(kernel),
                 .blocks = blocks,
                 .threads = kThreads,
                 .shared_bytes = shared_bytes,
                 .overlaps_previous = gpu.is_hopper()},
                stream, problem);
}

}  // namespace samebits::gpu::experts
