#include "samebits/device.h"

#include "core/fail.h"
#include "cpu/backend.h"
#include "cpu/thread_pool.h"
#include "ops/backends.h"
#include "ops/chain_probe.h"

#ifdef SAMEBITS_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace samebits {

Backend& backend_for(Device device) {
  if (device.type == DeviceType::kCpu) return cpu::backend();
#ifdef SAMEBITS_WITH_CUDA
  return gpu::backend(device.index);
#else
  fail(to_string(device), "no GPU can be used, because samebits was built without nvcc");
#endif
}

std::string_view version() { return SAMEBITS_VERSION; }

void synchronize(Device device, Stream stream) { backend_for(device).synchronize(stream); }

DeviceInfo device_info(Device device) {
  DeviceInfo info = backend_for(device).info();
  info.matches_cpu = device.type == DeviceType::kCpu || has_the_cpus_chain(device);
  return info;
}

std::vector<Device> devices() {
  std::vector<Device> found{Device::cpu()};
#ifdef SAMEBITS_WITH_CUDA
  for (const int index : gpu::usable_devices()) found.push_back(Device::cuda(index));
#endif
  return found;
}

int num_threads() { return cpu::thread_count(); }

void set_num_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    fail("set_num_threads", "{} threads; use 1 to {}", threads, kMaxThreads);
  }
  cpu::set_thread_count(threads);
}

}  // namespace samebits
