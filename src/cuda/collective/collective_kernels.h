// What the host and the collectives' kernels agree on. A thread block runs each channel.
#pragma once

#include "comm/collective.h"

namespace samebits::gpu {

// The kernels keep to these registers, so this many of their threads fit on a multiprocessor.
inline constexpr int kCollectiveRegisters = 128;
inline constexpr int kResidentThreads = 512;
inline constexpr int kExchangeThreads = 256;

// For all work but kNormalize. It takes (HeapHandle, Collective).
const void* exchange_kernel();

// The same, for a one-shot all-reduce with aligned tensors and one piece of this size a channel.
inline constexpr int kBriefPieceBytes = kExchangeThreads * 16;
const void* brief_all_reduce_kernel(DType dtype);

// It takes (HeapHandle, Collective, RowProblem), and a thread for each kUsualPacks packs of a row.
const void* reduce_norm_kernel(DType dtype, RowProblem::Sink sink, Scheme scheme);

}  // namespace samebits::gpu
