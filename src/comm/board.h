#pragma once

#include <bitset>
#include <memory>

#include "comm/heap_handle.h"
#include "comm/shared_memory.h"

namespace samebits {

// What a group's hosts share, whatever its devices: what has become of each rank, and a heap with
// no room for data, on which they can meet.
class Board {
 public:
  using Ranks = std::bitset<kMaxWorldSize>;

  static std::shared_ptr<Block> create();

  // `elsewhere` are the ranks in other processes.
  Board(const Block::Name& name, int rank, int world_size, Ranks elsewhere);

  // All but its timeout, its status, and whether it is oversubscribed.
  HeapHandle meeting_place() const;

  // A rank's first fault stays. Returns this rank's.
  Fault declare(Fault fault) const;
  Fault own_fault() const;

  // Declares the ranks whose processes have ended without a word.
  void notice_deaths() const;
  void copy_faults(Status& status) const;

  // This rank will not touch a peer's block again.
  void leave() const;
  bool have_other_processes_left() const;

 private:
  Fault& fault_word(int rank) const;

  std::shared_ptr<SharedMemory> memory_;
  int rank_;
  int world_size_;
  Ranks elsewhere_;
};

}  // namespace samebits
