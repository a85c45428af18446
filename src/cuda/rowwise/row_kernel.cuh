// The one row kernel, made from a producer and a sink.
#pragma once

#include "cuda/rowwise/sinks.cuh"

namespace samebits::gpu {

template <class Producer, class Sink>
__global__ void __launch_bounds__(kMaxRowThreads)
    row_kernel(const __grid_constant__ RowProblem problem, const TeamShape shape) {
  typename Producer::Team team(problem.rows.count, problem.width, shape);
  const RowOffsets offsets = problem.rows.offsets(team.row());
  Producer producer(team, problem, offsets);
  Sink::drain(team, producer, problem, offsets);
}

template <class Producer, class Sink>
const void* row_kernel_of() {
  return reinterpret_cast<const void*>(row_kernel<Producer, Sink>);
}

// Returns choose.operator()<T, Team>() for the type of x and the usual team.
template <class Choose>
const void* with_type_and_team(const RowProblem& problem, bool dense, Choose choose) {
  return with_float(problem.x.dtype, [&](auto type) {
    using T = decltype(type);
    return dense ? choose.template operator()<T, Team<kUsualPacks, true>>()
                 : choose.template operator()<T, Team<kUsualPacks, false>>();
  });
}

}  // namespace samebits::gpu
