#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

namespace samebits {

// A Rendezvous for ranks that are threads of one process.
class ThreadRendezvous {
 public:
  explicit ThreadRendezvous(int world_size) : world_size_(world_size) {}

  void all_gather(int rank, std::span<const std::byte> own, std::span<std::byte> all);

  // A rank will never come: every meeting that is not yet complete throws.
  void close();

 private:
  int world_size_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::byte> arriving_;
  std::vector<std::byte> complete_;
  int present_ = 0;
  std::uint64_t meetings_ = 0;
  bool is_closed_ = false;
};

}  // namespace samebits
