#pragma once

#include <cstring>
#include <functional>
#include <thread>

#include "comm/exchange.h"

namespace samebits {

// Between two looks at something that a thread has waited this long for. Ranks may be more than the
// cores, so it never just spins.
inline void pause_after(std::int64_t waited_ns) {
  constexpr std::int64_t kEagerNs = 2'000'000;
  if (waited_ns < kEagerNs) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::nanoseconds(lesser(waited_ns / 64, kEagerNs / 2)));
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
  static void pause(std::int64_t waited_ns) { pause_after(waited_ns); }
  void watch() const { watch_(); }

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
