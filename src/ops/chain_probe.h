// Finds out by trying whether tensor cores round as the CPU's model of them does. Generations
// differ in how many products a step takes, and in how many bits of them it keeps.
#pragma once

#include <functional>

#include "samebits/view.h"

namespace samebits {

// out[M, N] = x[M, K] @ weight[N, K]^T in fp32, of contiguous 16-bit tensors on the CPU.
using ProbedProduct =
    std::function<void(const View& out, const ConstView& x, const ConstView& weight)>;

bool has_the_cpus_chain(const ProbedProduct& product);

// Of `linear` on that device, which is tried once.
bool has_the_cpus_chain(Device device);

}  // namespace samebits
