// The words that ranks share. Peers may be on other GPUs, so on a GPU these have system scope.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <type_traits>

#include "arith/portable.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#include <cuda/ptx>
#endif

namespace samebits::shared {

#ifdef __CUDA_ARCH__
namespace order = cuda;
template <class T>
using Ref = cuda::atomic_ref<T, cuda::thread_scope_system>;
// For a word that only one rank's kernels touch.
template <class T>
using LocalRef = cuda::atomic_ref<T, cuda::thread_scope_device>;
#else
namespace order = std;
template <class T>
using Ref = std::atomic_ref<T>;
template <class T>
using LocalRef = std::atomic_ref<T>;
#endif

template <class T>
SAMEBITS_HD T acquire(T& word) {
  return Ref<T>(word).load(order::memory_order_acquire);
}

template <class T>
SAMEBITS_HD void release(T& word, std::type_identity_t<T> value) {
  Ref<T>(word).store(value, order::memory_order_release);
}

// A store that is seen before any that follows it.
SAMEBITS_HD void announce(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  release(word, value);
  cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
#else
  Ref<std::uint64_t>(word).exchange(value);
#endif
}

template <class T>
SAMEBITS_HD T peek(T& word) {
  return LocalRef<T>(word).load(order::memory_order_relaxed);
}

template <class T>
SAMEBITS_HD void put(T& word, std::type_identity_t<T> value) {
  LocalRef<T>(word).store(value, order::memory_order_relaxed);
}

// Returns what it was.
SAMEBITS_HD std::uint32_t increment(std::uint32_t& word) {
  return LocalRef<std::uint32_t>(word).fetch_add(1, order::memory_order_relaxed);
}

// Sets a word that is still zero, and says whether it was.
template <class T>
SAMEBITS_HD bool claim(T& word, T value) {
  T zero{};
  return LocalRef<T>(word).compare_exchange_strong(zero, value, order::memory_order_acq_rel);
}

SAMEBITS_HD std::int64_t nanoseconds() {
#ifdef __CUDA_ARCH__
  return static_cast<std::int64_t>(cuda::ptx::get_sreg_globaltimer());
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

}  // namespace samebits::shared
