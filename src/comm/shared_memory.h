#pragma once

#include "comm/block.h"

namespace samebits {

// A block of the host's memory, zeroed. It is a file that is in no directory, so nothing is left of
// it however its processes end, and a peer opens it through /proc, which only the same user may.
class SharedMemory final : public Block {
 public:
  explicit SharedMemory(std::int64_t bytes);
  // Another process's. Throws if that is not within reach.
  explicit SharedMemory(const Name& name);
  ~SharedMemory() override;

  // A process may hold any of these marks. The system takes them away when it ends, and a forked
  // child does not have them.
  void hold_mark(int index, bool holds) const;
  bool is_held_elsewhere(int index) const;

 private:
  void map();

  int file_ = -1;
};

}  // namespace samebits
