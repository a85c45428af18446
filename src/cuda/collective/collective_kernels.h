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

// It takes (HeapHandle, Collective, RowProblem), and a thread for each kUsualPacks packs of a row.
const void* reduce_norm_kernel(DType dtype, RowProblem::Sink sink, Scheme scheme);

}  // namespace samebits::gpu
