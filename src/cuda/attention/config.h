// What is compiled into an attention kernel, and how the host finds the kernel for a problem.
#pragma once

#include "core/attention_problem.h"
#include "core/dispatch.h"

namespace samebits::gpu::attention {

// Every part of a kernel takes this one parameter.
template <class ElementType, int kSize, bool kPlain = false>
struct KernelConfig {
  using Element = ElementType;
  // Narrower heads are filled up with zeros, which change nothing at the end of a chain.
  static constexpr int kHeadSize = kSize;
  // Whether it takes only problems that are `is_plain`. The functions below are then constants.
  static constexpr bool kIsPlain = kPlain;

  SAMEBITS_HD static int head_size(const AttentionProblem& p) {
    return kPlain ? kSize : p.head_size;
  }
  SAMEBITS_HD static bool has_cap(const AttentionProblem& p) { return !kPlain && p.has_cap(); }
  // Of the first key that is seen, or of its tile.
  SAMEBITS_HD static int first(int number) { return kPlain ? 0 : number; }
  SAMEBITS_HD static KeySpan span(KeySpan keys) { return {first(keys.first), keys.end}; }
  SAMEBITS_HD static arith::AttentionResult result(const AttentionProblem& p,
                                                   const arith::Weights& total, int seen,
                                                   int head) {
    return kPlain ? arith::AttentionResult(total, seen, p.rate, nullptr)
                  : p.result(total, seen, head);
  }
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

// Most models need none of the variants, which would cost a short call up to a tenth of its time.
inline bool is_plain(const AttentionProblem& p) {
  return (p.head_size == 64 || p.head_size == 128) && !p.has_window() && !p.has_cap() &&
         !p.keys_dropped.exists() && p.sinks == nullptr;
}

// with_config, for a kernel that has plain versions too.
template <class Body>
auto with_plainest_config(const AttentionProblem& p, Body body) {
  if (!is_plain(p)) return with_config(p, body);
  return with_config<128>(p, [&]<class Config>(Config) {
    return body(KernelConfig<typename Config::Element, Config::kHeadSize, true>{});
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
