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

}  // namespace samebits::cpu
