#include "comm/rendezvous.h"

#include <algorithm>

#include "core/fail.h"

namespace samebits {

ThreadRendezvous::ThreadRendezvous(int world_size, std::chrono::nanoseconds timeout)
    : timeout_(timeout), arriving_(world_size), present_(world_size) {}

std::vector<std::string> ThreadRendezvous::all_gather(std::string_view op, int rank,
                                                      std::string message) {
  std::unique_lock lock(mutex_);
  if (!closed_.empty()) fail(op, "{}", closed_);
  arriving_[rank] = std::move(message);
  present_[rank] = true;
  const auto first_absent = [&] { return std::ranges::find(present_, false) - present_.begin(); };
  const std::uint64_t meeting = meetings_;
  if (first_absent() == std::ssize(present_)) {
    // The next meeting cannot end before every rank has read this one's messages.
    complete_ = arriving_;
    present_.assign(present_.size(), false);
    ++meetings_;
    changed_.notify_all();
  }
  if (!changed_.wait_for(lock, timeout_, [&] { return meetings_ > meeting || !closed_.empty(); })) {
    closed_ = fmt::format("rank {} did not arrive within {:g} s", first_absent(),
                          std::chrono::duration<double>(timeout_).count());
    changed_.notify_all();
  }
  if (meetings_ == meeting) fail(op, "{}", closed_);
  return complete_;
}

void ThreadRendezvous::close(std::string reason) {
  const std::lock_guard lock(mutex_);
  if (closed_.empty()) closed_ = std::move(reason);
  changed_.notify_all();
}

}  // namespace samebits
