# Decides SAMEBITS_WITH_CUDA, and sets the flags for the kernels.
set(SAMEBITS_WITH_CUDA OFF)
if(SAMEBITS_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc: building samebits for the CPU alone")
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
    return()
  endif()
elseif(NOT SAMEBITS_CUDA)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # each file names its own
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "samebits needs CUDA 12.8 or later, and nvcc is "
                      "${CMAKE_CUDA_COMPILER_VERSION}. -DSAMEBITS_CUDA=OFF builds for the CPU alone.")
endif()
find_package(CUDAToolkit REQUIRED)
set(SAMEBITS_WITH_CUDA ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

set(cuda_flags -std=c++20 --fmad=false --expt-relaxed-constexpr -Xcompiler=-ffp-contract=off)
if(SAMEBITS_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
set(hopper_targets -gencode=arch=compute_90a,code=sm_90a)
set(portable_targets ${hopper_targets})
if(NOT SAMEBITS_HOPPER_ONLY)
  # All others run one PTX, which is compiled once. It is kept too, for GPUs that come later.
  string(REGEX REPLACE "([0-9]+)" "sm_\\1" codes "${SAMEBITS_OTHER_GPUS}")
  list(APPEND portable_targets "-gencode=arch=compute_80,code=[${codes},compute_80]")
endif()
