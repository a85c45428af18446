#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace samebits {

// How the ranks of a group reach one another on the host.
class Rendezvous {
 public:
  Rendezvous() = default;
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  virtual ~Rendezvous() = default;

  // Waits for every rank's message, and returns them in the order of the ranks. Throws, naming the
  // rank, if one has gone or is late.
  virtual std::vector<std::string> all_gather(std::string_view op, int rank,
                                              std::string message) = 0;
};

// For ranks that are threads of one process.
class ThreadRendezvous final : public Rendezvous {
 public:
  ThreadRendezvous(int world_size, std::chrono::nanoseconds timeout);

  std::vector<std::string> all_gather(std::string_view op, int rank, std::string message) override;

  // Ends the group: every meeting that is not yet complete throws the first reason given.
  void close(std::string reason);

 private:
  std::chrono::nanoseconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> arriving_;
  std::vector<bool> present_;
  std::vector<std::string> complete_;
  std::uint64_t meetings_ = 0;
  std::string closed_;
};

}  // namespace samebits
