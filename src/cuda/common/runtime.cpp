#include "cuda/common/runtime.h"

#include <limits>
#include <set>
#include <tuple>

#include "core/fail.h"

namespace samebits::gpu {
namespace {

// A kernel has to be allowed more than 48 KiB, or a cluster of more than 8, once on each GPU.
void allow_large_launch(const Gpu& gpu, std::string_view op, const Launch& launch) {
  thread_local std::set<std::tuple<const void*, int, cudaFuncAttribute>> allowed;
  const auto allow = [&](cudaFuncAttribute attribute, int value) {
    const std::tuple key(launch.kernel, gpu.index, attribute);
    if (allowed.contains(key)) return;
    check(cudaFuncSetAttribute(launch.kernel, attribute, value), op);
    allowed.insert(key);
  };
  if (launch.shared_bytes > 48 << 10)
    allow(cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_memory);
  if (launch.cluster > Gpu::kPortableCluster)
    allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

class Configuration {
 public:
  Configuration(const Launch& launch, Stream stream) {
    config_.gridDim = static_cast<unsigned>(launch.blocks);
    config_.blockDim = launch.threads;
    config_.dynamicSmemBytes = launch.shared_bytes;
    config_.stream = native(stream);
    config_.attrs = attributes_;
    if (launch.cluster > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(launch.cluster),
                                                             1, 1};
    }
    if (launch.overlaps_previous) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_{};
};

}  // namespace

void check(cudaError_t status, std::string_view op) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kOther, op,
       "CUDA says: {}", cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (function == nullptr) fail(name, "the NVIDIA driver does not have it; update the driver");
  return function;
}

DeviceScope::DeviceScope(int index) {
  static const auto get_current =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  get_current(&previous_);
  check(cudaSetDevice(index), "cuda");
}

DeviceScope::~DeviceScope() {
  static const auto set_current =
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(driver_function("cuCtxSetCurrent"));
  if (previous_ != nullptr) set_current(previous_);
}

void* try_allocate(std::int64_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status != cudaErrorMemoryAllocation) check(status, "allocate");
  cudaGetLastError();
  return data;
}

void launch_with(const Gpu& gpu, std::string_view op, const Launch& launch, Stream stream,
                 void** arguments) {
  if (launch.blocks > std::numeric_limits<int>::max()) {
    fail(op, "it would take {} thread blocks, more than one launch has; split the tensor",
         launch.blocks);
  }
  allow_large_launch(gpu, op, launch);
  check(cudaLaunchKernelExC(Configuration(launch, stream).get(), launch.kernel, arguments), op);
}

int count_resident_clusters(const Gpu& gpu, const Launch& launch) {
  allow_large_launch(gpu, "cuda", launch);
  int clusters = 0;
  const cudaError_t status =
      cudaOccupancyMaxActiveClusters(&clusters, launch.kernel, Configuration(launch, {}).get());
  if (status == cudaSuccess) return clusters;
  cudaGetLastError();  // a slice of a GPU may have no room for the size at all
  return 0;
}

}  // namespace samebits::gpu
