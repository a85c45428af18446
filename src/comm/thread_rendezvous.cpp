#include "comm/thread_rendezvous.h"

#include <algorithm>

#include "core/fail.h"

namespace samebits {

void ThreadRendezvous::all_gather(int rank, std::span<const std::byte> own,
                                  std::span<std::byte> all) {
  std::unique_lock lock(mutex_);
  arriving_.resize(all.size());
  std::ranges::copy(own, arriving_.begin() + rank * std::ssize(own));
  const std::uint64_t meeting = meetings_;
  if (++present_ == world_size_) {
    // The next meeting cannot end before every rank has read this one's messages.
    complete_ = arriving_;
    present_ = 0;
    ++meetings_;
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return meetings_ > meeting || is_closed_; });
  if (meetings_ == meeting) fail("launch", "another rank could not start");
  std::ranges::copy(complete_, all.begin());
}

void ThreadRendezvous::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

}  // namespace samebits
