// What the operating system says of this machine.
#pragma once

#include <cstdint>
#include <string>

namespace samebits::cpu {

std::string processor_name();

struct Memory {
  std::int64_t total;
  std::int64_t free;
};

// In bytes, within the limit of the process's container if it has one.
Memory memory();

// Linux grants more than it has, and kills the process that then touches it.
inline bool has_room_for(std::int64_t bytes) {
  constexpr std::int64_t kWorthChecking = std::int64_t{1} << 26;
  return bytes <= kWorthChecking || bytes <= memory().free;
}

}  // namespace samebits::cpu
