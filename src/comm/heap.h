#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "comm/heap_layout.h"
#include "core/backend.h"

namespace samebits {

// The symmetric heap of ranks that are threads of one process, on one device. It owns every rank's
// block, so that no block goes while a peer may still write to it.
class LocalHeap {
 public:
  // `heap_size` is the most that one rank's block may take.
  LocalHeap(Backend& backend, int world_size, std::int64_t heap_size);

  HeapHandle handle(int rank, std::chrono::nanoseconds timeout) const;

 private:
  template <class T>
  using Owned = std::unique_ptr<T, std::function<void(T*)>>;

  HeapLayout layout_;
  std::vector<Owned<void>> blocks_;
  std::vector<Owned<int>> statuses_;
};

}  // namespace samebits
