#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "comm/exchange.h"
#include "comm/heap.h"
#include "samebits/group.h"

namespace samebits {

// One rank's part in a group: it keeps the rank in step with its peers, runs its collectives, and
// turns their faults into errors.
class Group::Member {
 public:
  // The ranks of `launch` meet on the host before every call, and can go on after a disagreement.
  enum class Origin : std::uint8_t { kLaunched, kJoined };

  Member(Origin origin, int rank, int world_size, const Rendezvous& rendezvous,
         const GroupOptions& options, Backend& (*backend_for)(Device));
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  Device device() const { return device_; }
  const HeapHandle& heap() const { return heap_.handle(); }
  Stream stream() const { return heap_.port().stream(); }
  Tuning tuning() const { return heap_.port().tuning(); }
  // A forked child has a copy of its parent's, and must not act for it.
  bool is_inherited() const { return getpid() != process_; }

  // Whether a call has thrown the group's fault.
  bool has_raised_fault() const { return has_raised_fault_; }

  std::optional<Fusion> fuse(const SummedProduct& product) const {
    return heap_.port().fuse(heap(), product);
  }

  void run(Collective call, Stream stream);
  void run(const Request& request, const Fusion& fusion, Stream stream);
  void synchronize(std::string_view op, Stream stream);
  // Waits for this rank's work, and then for every rank to make the same request.
  void barrier(const Request& request);
  Tensor empty(const Dims& shape, DType dtype);
  void abandon() const;

 private:
  // Calls start(request) in this rank's order and in step with its peers, after a gate if wanted.
  template <class Start>
  void run_in_turn(Request request, Stream stream, bool is_gated, Start start);
  void refuse_if_inherited(std::string_view op) const;
  std::unique_lock<std::recursive_mutex> enter(std::string_view op);
  void meet_on_host(const Request& request, std::optional<Stream> stream = std::nullopt);
  void wait_until_idle(Stream stream);
  void spread_faults();
  void watch();
  void raise_fault(std::string_view op);

  Origin origin_;
  Device device_;
  pid_t process_ = getpid();
  std::function<bool()> interrupted_;
  std::function<void()> watch_ = [this] { watch(); };
  Heap heap_;
  bool meets_on_host_;
  Status meeting_status_;
  HeapHandle meeting_place_;
  std::recursive_mutex calls_;
  std::uint16_t captured_calls_ = 0;
  std::atomic<bool> has_raised_fault_ = false;
  int exceptions_ = std::uncaught_exceptions();
  std::jthread watchdog_;
};

}  // namespace samebits
