#include "cpu/host.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>

namespace samebits::cpu {
namespace {

// The value in the first "key: value" line of a file, or nothing.
std::string field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    const std::size_t start = line.find_first_not_of(" \t:", key.size());
    return start == std::string::npos ? "" : line.substr(start);
  }
  return "";
}

}  // namespace

std::string processor_name() {
  const std::string name = field("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

Memory memory() {
  std::int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    std::int64_t limit = 0;
    if (std::ifstream(path) >> limit) total = std::min(total, limit);
  }
  const std::string kibibytes = field("/proc/meminfo", "MemAvailable");
  const std::int64_t free =
      kibibytes.empty() ? total : std::strtoll(kibibytes.c_str(), nullptr, 10) * 1024;
  return {total, std::min(free, total)};
}

}  // namespace samebits::cpu
