// The CUDA runtime and driver, as the back end needs them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "samebits/device.h"

namespace samebits::gpu {

// Throws "op: what CUDA says" unless all is well.
void check(cudaError_t status, std::string_view op);

// The driver is found at run time, so that the library loads on a machine without one.
void* driver_function(const char* name);

// What the launchers need to know of a GPU.
struct Gpu {
  static constexpr int kPortableCluster = 8;
  static constexpr int kLargestCluster = 16;

  int index = 0;
  std::string name;
  std::array<std::uint64_t, 2> uuid{};
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  int shared_memory = 0;  // the most that a block may have
  double memory_bytes_per_second = 0;
  // How many clusters of each size fit at once, at one block to a multiprocessor. Multiprocessors
  // come in groups of uneven size, so large clusters leave some idle. Set on Hopper only.
  std::array<int, kLargestCluster + 1> resident_clusters{};

  // In a plan for one of several ranks on it: how many share its memory and L2.
  int tenants = 1;

  bool is_hopper() const { return major == 9; }
};

// Makes a GPU current for a scope. A thread that had no context keeps the new one: going back to
// "device 0" would create a context on a GPU that this process may never use.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
};

// Cleaning up fails only once the context is lost or the process is ending, and then there is
// nothing left to give back.
template <class Step>
void clean_up(int index, Step step) noexcept {
  try {
    const DeviceScope scope(index);
    step();
  } catch (const Error&) {
    return;
  }
}

// On the current GPU, or null if there is no room.
void* try_allocate(std::int64_t bytes);

struct Launch {
  const void* kernel = nullptr;
  std::int64_t blocks = 1;
  dim3 threads;
  int cluster = 1;
  int shared_bytes = 0;
  // The kernel may start while the one before it on the stream still runs. It must then call
  // cudaGridDependencySynchronize before it writes memory or trusts what it reads.
  bool overlaps_previous = false;
};

void launch_with(const Gpu& gpu, std::string_view op, const Launch& launch, Stream stream,
                 void** arguments);

template <class... Arguments>
void launch_kernel(const Gpu& gpu, std::string_view op, const Launch& launch, Stream stream,
                   const Arguments&... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch_with(gpu, op, launch, stream, pointers);
}

// How many clusters of this launch fit on the GPU at once.
int count_resident_clusters(const Gpu& gpu, const Launch& launch);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace samebits::gpu
