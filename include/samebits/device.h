#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "samebits/error.h"

namespace samebits {

/// The library's version, such as "0.1.0".
SAMEBITS_API std::string_view version();

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceType::kCuda, index}; }
  friend constexpr bool operator==(const Device&, const Device&) = default;
};

/// "cpu" or "cuda:0".
SAMEBITS_API std::string to_string(Device device);

/// A `cudaStream_t`, not owned. Null is the default stream. Work on the CPU ignores it and is
/// finished when the call returns.
struct Stream {
  void* handle = nullptr;

  friend constexpr bool operator==(const Stream&, const Stream&) = default;
};

/// Waits for all that was put on `stream`.
SAMEBITS_API void synchronize(Device device, Stream stream);

struct DeviceInfo {
  Device device;
  std::string name;
  /// What the kernels run there: "AVX2", "sm_90a wgmma" and so on.
  std::string instruction_set;
  /// CPU threads, or a GPU's multiprocessors.
  int processors = 0;
  std::int64_t total_memory = 0;
  std::int64_t free_memory = 0;
  /// Whether results equal the CPU's. If not, they still do not depend on batch, rank or split.
  /// It is measured: the tensor cores have to round some thousands of hard sums as the CPU does.
  bool matches_cpu = false;
  /// Whether `linear` takes FP8 other than MXFP8, which needs the CPU or a Hopper GPU.
  bool has_fp8_products = false;
};

/// Throws, with the reason, if samebits cannot run on `device`. The first call for a GPU runs a few
/// small products on its default stream, and waits for them.
SAMEBITS_API DeviceInfo device_info(Device device);

/// The CPU, then every GPU that samebits can run on.
SAMEBITS_API std::vector<Device> devices();

inline constexpr int kMaxThreads = 1024;

/// How many threads a CPU operation uses. It starts as `SAMEBITS_NUM_THREADS`, or else the cores
/// that the process may run on, and never changes a result.
SAMEBITS_API int num_threads();
SAMEBITS_API void set_num_threads(int threads);

}  // namespace samebits
