// What the host and the collectives' kernels agree on. A thread block runs each channel.
#pragma once

#include "comm/collective.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu {

// The kernels keep to these registers, so this many of their threads fit on a multiprocessor.
inline constexpr int kCollectiveRegisters = 128;
inline constexpr int kResidentThreads = 512;
inline constexpr int kExchangeThreads = 256;

// For all work but kNormalize. It takes (HeapHandle, Collective).
const void* exchange_kernel();

// The same, for a one-shot all-reduce with aligned tensors and one piece of this size a channel.
inline constexpr int kSmallPieceBytes = kExchangeThreads * 16;
const void* small_all_reduce_kernel(DType dtype);

// The GPU has to be current.
void sum_parts(const Gpu& gpu, const PartsProblem& problem, Stream stream);

}  // namespace samebits::gpu
