#include "comm/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <ctime>

namespace samebits {
namespace {

void futex(std::uint64_t& flag, int operation, std::uint32_t value, const timespec* timeout) {
  static_assert(std::endian::native == std::endian::little);
  syscall(SYS_futex, reinterpret_cast<std::uint32_t*>(&flag) + 1, operation, value, timeout);
}

}  // namespace

void sleep_while_flag_is(std::uint64_t& flag, std::uint64_t seen, std::int64_t most_ns) {
  constexpr std::int64_t kSecondNs = 1'000'000'000;
  const timespec timeout{.tv_sec = most_ns / kSecondNs, .tv_nsec = most_ns % kSecondNs};
  futex(flag, FUTEX_WAIT, seen >> 32, &timeout);
}

void wake_sleeper(std::uint64_t& flag) { futex(flag, FUTEX_WAKE, 1, nullptr); }

}  // namespace samebits
