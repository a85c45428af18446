#pragma once

#include <cstdint>

#include "core/gemm_problem.h"
#include "core/row_problem.h"
#include "samebits/device.h"

namespace samebits {

struct Collective;
struct HeapHandle;

// What one device does for the rest of the library. Backends live as long as the process, and any
// thread may call them.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual DeviceInfo info() = 0;

  // Null if there is no room. Memory is aligned to 256 bytes.
  virtual void* allocate(std::int64_t bytes) = 0;
  virtual void release(void* data) noexcept = 0;
  // Between this device and the host, or within either. Returns when the copy is finished.
  virtual void copy(void* to, const void* from, std::int64_t bytes, Stream stream) = 0;

  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual void synchronize(Stream stream) = 0;

  virtual void gemm(const GemmProblem& problem, Stream stream) = 0;
  // The same, of the x that `prepare` writes. Nothing else reads that, so its layout is free.
  virtual void gemm(const RowProblem& prepare, const GemmProblem& problem, Stream stream) = 0;
  virtual void rows(const RowProblem& problem, Stream stream) = 0;

  // Gets ready for `world_size` ranks on this device, and says how many channels each may use.
  virtual int prepare_collectives(int world_size) = 0;
  // A zeroed word that the device can write and the host can read without waiting for it.
  virtual int* allocate_status() = 0;
  virtual void release_status(int* status) noexcept = 0;
  virtual void collective(const HeapHandle& heap, const Collective& call, Stream stream) = 0;
};

}  // namespace samebits
