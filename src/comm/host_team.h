#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <thread>

#include "comm/exchange.h"
#include "comm/futex.h"

namespace samebits {

// Between two looks at something that a thread has waited this long for. Most waits are shorter
// than a sleep can be, so it first only yields, unless another rank needs the core.
inline void pause_after(std::int64_t waited_ns, bool is_oversubscribed) {
  constexpr std::int64_t kEagerNs = 2'000'000;
  if (waited_ns < kEagerNs && !is_oversubscribed) return std::this_thread::yield();
  const std::int64_t sleep_ns = std::clamp<std::int64_t>(waited_ns / 64, 1, kEagerNs / 2);
  std::this_thread::sleep_for(std::chrono::nanoseconds(sleep_ns));
}

// One thread as a channel's team.
class HostTeam {
 public:
  static constexpr int kEagerLooks = 0;
  static constexpr std::int64_t kWatchNs = 5'000'000;

  HostTeam(const HeapHandle& heap, const std::function<void()>& watch)
      : heap_(heap), watch_(watch) {}

  static bool leads() { return true; }
  template <class Make>
  static std::uint32_t from_leader(Make make) {
    return make();
  }
  template <class Visit>
  void for_each_peer(Visit visit) const {
    for (int peer = 0; peer < heap_.world_size; ++peer) visit(peer);
  }
  static void sync() {}
  static bool all(bool condition) { return condition; }
  void watch() const { watch_(); }

  // Waking costs each round a system call for each peer, so ranks with a core each poll instead.
  void pause(const FlagWait& wait) const {
    if (!heap_.layout.is_oversubscribed) return pause_after(wait.waited_ns, false);
    sleep_while_flag_is(wait.flag, wait.seen, wait.until_watch_ns);
  }
  void wake(int peer, std::uint64_t& flag) const {
    if (heap_.layout.is_oversubscribed && peer != heap_.rank) wake_sleeper(flag);
  }

  Inbound& inbound() const { return inbound_; }
  template <class Which>
  static void copy(int count, int /*longest*/, Which which) {
    for (int i = 0; i < count; ++i) {
      if (const Copy one = which(i); one.bytes > 0) std::memcpy(one.to, one.from, one.bytes);
    }
  }
  static void fill_with_nan(std::byte* to, int bytes, DType dtype) {
    for (int i = 0; i < bytes; ++i) to[i] = nan_byte(i, dtype);
  }
  static void finish_meeting() {}

 private:
  const HeapHandle& heap_;
  const std::function<void()>& watch_;
  mutable Inbound inbound_{};
};

}  // namespace samebits
