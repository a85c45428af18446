// The one row kernel, made from a producer and a sink.
#pragma once

#include "cuda/rowwise/quantizers.cuh"

namespace samebits::gpu {

template <class Producer, class Sink>
__global__ void __maxnreg__(Producer::Team::kRegisters)
    row_kernel(const __grid_constant__ RowProblem problem,
               const __grid_constant__ TeamShape shape) {
  typename Producer::Team team(problem, shape);
  const RowOffsets offsets = team.offsets(problem);
#if __CUDA_ARCH__ >= 900
  // A row kernel is short, so the next one had better get ready while the one before still runs.
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  Producer producer(team, problem, offsets);
  Sink::drain(team, producer, problem, offsets);
}

template <class Producer, class Sink>
const void* row_kernel_of() {
  return reinterpret_cast<const void*>(row_kernel<Producer, Sink>);
}

template <class Producer>
const void* quantizing_kernel(const RowProblem& problem) {
  return has_groups(problem.scheme) ? row_kernel_of<Producer, QuantizeGroups>()
                                    : row_kernel_of<Producer, QuantizeRows>();
}

template <class Producer>
const void* storing_or_quantizing_kernel(const RowProblem& problem) {
  return problem.sink == RowProblem::Sink::kStore ? row_kernel_of<Producer, Store>()
                                                  : quantizing_kernel<Producer>(problem);
}

// Returns choose.operator()<T, Team>() for the type of the values and the team.
template <class AnyTeam = Team<kFewPacks, Access::kCalled, Reach::kSpans>, class Choose>
const void* with_type_and_team(const RowProblem& problem, TeamKind team, Choose choose) {
  return with_float(problem.value_dtype(), [&](auto type) {
    using T = decltype(type);
    return team.dense
               ? choose.template operator()<T, Team<kUsualPacks, Access::kDense, Reach::kOneSpan>>()
               : choose.template operator()<T, AnyTeam>();
  });
}

}  // namespace samebits::gpu
