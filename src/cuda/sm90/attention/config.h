// What is compiled into an attention kernel, and how the host finds the kernel for a problem.
#pragma once

#include <string>

#include "core/attention_problem.h"
#include "core/dispatch.h"
#include "samebits/error.h"

namespace samebits::gpu::attention {

// Every part of a kernel takes this one parameter.
template <class ElementType, int kSize>
struct KernelConfig {
  using Element = ElementType;
  static constexpr int kHeadSize = kSize;
};

// Calls `body` with the problem's KernelConfig.
template <class Body>
auto with_config(const AttentionProblem& p, Body body) {
  return with_half(p.dtype, [&]<class T>(T) {
    if (p.head_size == 64) return body(KernelConfig<T, 64>{});
    if (p.head_size == 128) return body(KernelConfig<T, 128>{});
    throw Error("attention: there is no GPU kernel for a head size of " +
                std::to_string(p.head_size));
  });
}

struct Kernel {
  const void* function;
  int shared_bytes;
};

Kernel main_kernel(const AttentionProblem& problem);

// One thread of it sets Params::counter to 0.
const void* clearing_kernel();

// A warp of it merges one query's segments.
inline constexpr int kMergeWarps = 4;
const void* merge_kernel(const AttentionProblem& problem);

}  // namespace samebits::gpu::attention
