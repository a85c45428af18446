cmake_minimum_required(VERSION 3.25)
project(samebits VERSION 0.2.0 LANGUAGES CXX)

set(SAMEBITS_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO if there is an nvcc")
set(SAMEBITS_SANITIZE "" CACHE STRING "Sanitizers for host code: address,undefined or thread")
set(SAMEBITS_OTHER_GPUS 80,89,100,120 CACHE STRING "Compute capabilities to compile for, beside 90")
option(SAMEBITS_HOPPER_ONLY "Leave out the kernels for other GPUs, and build sooner" OFF)
option(SAMEBITS_BUILD_TORCH "Build the operators for the PyTorch that Python_EXECUTABLE has" OFF)
option(SAMEBITS_BUILD_TESTS "Build the tests" OFF)
option(SAMEBITS_WERROR "Make warnings errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)

# Results are defined bit for bit, so a * b + c must never become an FMA. The other two flags change
# no value: they let loops with a comparison or a square root vectorize.
set(host_flags -ffp-contract=off -fno-trapping-math -fno-math-errno -Wall -Wextra)
if(SAMEBITS_WERROR)
  list(APPEND host_flags -Werror)
endif()
if(SAMEBITS_SANITIZE)
  list(APPEND host_flags -fsanitize=${SAMEBITS_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SAMEBITS_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

# The command and the operators call the public API only, and so link their own copy of this.
add_library(samebits_format STATIC src/core/format.cpp)
target_include_directories(samebits_format PUBLIC src)
target_link_libraries(samebits_format PUBLIC dependency::fmt)

# The library with its internals in view, which the tests link too.
add_library(samebits_internal STATIC
  src/comm/block.cpp
  src/comm/board.cpp
  src/comm/collective.cpp
  src/comm/fault.cpp
  src/comm/futex.cpp
  src/comm/heap.cpp
  src/comm/member.cpp
  src/comm/request.cpp
  src/comm/shared_memory.cpp
  src/comm/thread_rendezvous.cpp
  src/core/scales.cpp
  src/core/view.cpp
  src/cpu/attention.cpp
  src/cpu/attention_gradients.cpp
  src/cpu/backend.cpp
  src/cpu/collective.cpp
  src/cpu/experts.cpp
  src/cpu/gemm.cpp
  src/cpu/host.cpp
  src/cpu/linear_attention.cpp
  src/cpu/port.cpp
  src/cpu/rope.cpp
  src/cpu/row_gradients.cpp
  src/cpu/rows.cpp
  src/cpu/sample.cpp
  src/cpu/targets.cpp
  src/cpu/thread_pool.cpp
  src/cpu/training.cpp
  src/ops/adamw.cpp
  src/ops/attention.cpp
  src/ops/chain_probe.cpp
  src/ops/checks.cpp
  src/ops/collectives.cpp
  src/ops/convolution.cpp
  src/ops/delta_rule.cpp
  src/ops/device.cpp
  src/ops/exact_sums.cpp
  src/ops/experts.cpp
  src/ops/gradients.cpp
  src/ops/group.cpp
  src/ops/grouped_linear.cpp
  src/ops/launch.cpp
  src/ops/matmul.cpp
  src/ops/parallel_linear.cpp
  src/ops/quantized_linear.cpp
  src/ops/reduce_norm.cpp
  src/ops/rope.cpp
  src/ops/row_problems.cpp
  src/ops/rowwise.cpp
  src/ops/sample.cpp
  src/ops/scalar.cpp
  src/ops/scalar_attention.cpp
  src/ops/scalar_gradients.cpp
  src/ops/scalar_sample.cpp
  src/ops/sequence_checks.cpp
  src/ops/shards.cpp
  src/ops/tensor.cpp)
target_include_directories(samebits_internal PUBLIC include src)
target_link_libraries(samebits_internal PUBLIC samebits_format dependency::highway Threads::Threads)
set_source_files_properties(src/ops/device.cpp
  PROPERTIES COMPILE_DEFINITIONS SAMEBITS_VERSION="${PROJECT_VERSION}")

if(SAMEBITS_WITH_CUDA)
  set(hopper_kernels
    src/cuda/fused/peer_bf16.cu
    src/cuda/fused/peer_fp16.cu
    src/cuda/sm90/attention/backward/main_kernel.cu
    src/cuda/sm90/attention/backward/teams_kernel.cu
    src/cuda/sm90/attention/decode/kernel.cu
    src/cuda/sm90/attention/main_kernel.cu
    src/cuda/sm90/gemm/strided_fp8.cu
    src/cuda/sm90/gemm/wgmma_bf16_k_major.cu
    src/cuda/sm90/gemm/wgmma_bf16_n_major.cu
    src/cuda/sm90/gemm/wgmma_fp16_k_major.cu
    src/cuda/sm90/gemm/wgmma_fp16_n_major.cu
    src/cuda/sm90/gemm/wgmma_fp8_to_bf16.cu
    src/cuda/sm90/gemm/wgmma_fp8_to_fp16.cu
    src/cuda/sm90/gemm/wgmma_mn_major.cu
    src/cuda/sm90/gemm/wgmma_mxfp8_to_bf16.cu
    src/cuda/sm90/gemm/wgmma_mxfp8_to_fp16.cu
    src/cuda/sm90/grouped/grouped_bf16.cu
    src/cuda/sm90/grouped/grouped_fp16.cu
    src/cuda/sm90/grouped/sequence_sums.cu)
  set(portable_kernels
    src/cuda/attention/backward/arrange_kernel.cu
    src/cuda/attention/backward/order_kernel.cu
    src/cuda/attention/merge_kernel.cu
    src/cuda/collective/exchange.cu
    src/cuda/collective/small_all_reduce.cu
    src/cuda/collective/sum_parts.cu
    src/cuda/experts/combine.cu
    src/cuda/experts/gather.cu
    src/cuda/experts/route.cu
    src/cuda/experts/sort.cu
    src/cuda/fused/reduce_norm.cu
    src/cuda/linear_attention/scan.cu
    src/cuda/linear_attention/steps.cu
    src/cuda/portable/attention/backward.cu
    src/cuda/portable/attention/forward.cu
    src/cuda/portable/fma.cu
    src/cuda/portable/mma_sync.cu
    src/cuda/rowwise/activations.cu
    src/cuda/rowwise/affine_norms.cu
    src/cuda/rowwise/column_sums.cu
    src/cuda/rowwise/conversions.cu
    src/cuda/rowwise/copy.cu
    src/cuda/rowwise/norms.cu
    src/cuda/rowwise/reductions.cu
    src/cuda/rowwise/rope.cu
    src/cuda/rowwise/row_gradients.cu
    src/cuda/rowwise/sample.cu
    src/cuda/rowwise/softmax.cu
    src/cuda/training/adamw.cu
    src/cuda/training/sums.cu)
  target_sources(samebits_internal PRIVATE ${hopper_kernels} ${portable_kernels}
    src/cuda/attention.cpp
    src/cuda/attention/backward/prepare.cpp
    src/cuda/backend.cpp
    src/cuda/common/runtime.cpp
    src/cuda/fused/peer_launch.cpp
    src/cuda/fused/peer_plan.cpp
    src/cuda/gemm.cpp
    src/cuda/grouped_gemm.cpp
    src/cuda/port.cpp
    src/cuda/rowwise/rows.cpp
    src/cuda/sm90/attention/backward/launch.cpp
    src/cuda/sm90/attention/decode/launch.cpp
    src/cuda/sm90/attention/launch.cpp
    src/cuda/sm90/gemm/cost_model.cpp
    src/cuda/sm90/gemm/launch.cpp
    src/cuda/sm90/gemm/plan.cpp
    src/cuda/sm90/grouped/launch.cpp
    src/cuda/sm90/grouped/plan.cpp)
  set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${hopper_targets}")
  set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS "${portable_targets}")
  target_compile_options(samebits_internal PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
  target_compile_definitions(samebits_internal PUBLIC SAMEBITS_WITH_CUDA)
  target_include_directories(samebits_internal SYSTEM PRIVATE ${cutlass_HEADERS})
  target_link_libraries(samebits_internal PUBLIC CUDA::cudart_static)
endif()

add_library(samebits SHARED)
add_library(samebits::samebits ALIAS samebits)
target_sources(samebits PRIVATE $<TARGET_OBJECTS:samebits_internal>)
target_link_libraries(samebits PRIVATE samebits_internal)
target_include_directories(samebits INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(samebits INTERFACE cxx_std_20)
# The CUDA runtime stays private, so that it cannot meet the one that PyTorch has loaded.
target_link_options(samebits PRIVATE LINKER:--exclude-libs,ALL)

add_subdirectory(src/cli)
include(cmake/install.cmake)

if(SAMEBITS_BUILD_TORCH)
  add_subdirectory(src/torch)
endif()

if(SAMEBITS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(SAMEBITS_WITH_CUDA)
    add_subdirectory(benchmarks/cost_model)
  endif()
endif()

# Sanitizers build the host code again, and much of that is parsing these headers. Other builds
# leave them to each file, so that a missing include shows, and clang-tidy can read the commands.
if(SAMEBITS_SANITIZE)
  target_precompile_headers(samebits_internal PRIVATE <algorithm> <cmath> <functional> <map>
    <memory> <mutex> <optional> <span> <thread> <variant> <vector> <fmt/format.h>)
  target_precompile_headers(samebits_cli PRIVATE <fmt/format.h> <nlohmann/json.hpp>)
  if(SAMEBITS_BUILD_TESTS)
    target_precompile_headers(samebits_tests PRIVATE <random> <fmt/format.h> <gtest/gtest.h>)
  endif()
endif()
