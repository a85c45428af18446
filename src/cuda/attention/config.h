// What is compiled into an attention kernel, and how the host finds the kernel for a problem.
#pragma once

#include "core/attention_problem.h"
#include "core/dispatch.h"

namespace samebits::gpu::attention {

// Every part of a kernel takes this one parameter.
template <class ElementType, int kSize>
struct KernelConfig {
  using Element = ElementType;
  // Narrower heads are filled up with zeros, which change nothing at the end of a chain.
  static constexpr int kHeadSize = kSize;
};

// The kHeadSize of the problem's kernels.
SAMEBITS_HD int padded_head_size(const AttentionProblem& p) {
  return p.head_size <= 64 ? 64 : p.head_size <= 128 ? 128 : kLargestHead;
}

// Calls `body` with the problem's KernelConfig, for heads of at most kLargest.
template <int kLargest = kLargestHead, class Body>
auto with_config(const AttentionProblem& p, Body body) {
  return with_half(p.dtype, [&]<class T>(T) {
    if (padded_head_size(p) == 64) return body(KernelConfig<T, 64>{});
    if (padded_head_size(p) == 128) return body(KernelConfig<T, 128>{});
    return body(KernelConfig<T, kLargest>{});
  });
}

struct Kernel {
  const void* function;
  int shared_bytes;
};

// Whether each vector is contiguous, and aligned to that many values.
inline bool has_aligned_vectors(const Heads<const void>& of, std::int64_t values) {
  const std::int64_t strides = of.batch_stride | of.token_stride | of.head_stride | of.page_stride;
  return of.stride == 1 && strides % values == 0 && is_aligned(of.data, 2 * values);
}

}  // namespace samebits::gpu::attention
