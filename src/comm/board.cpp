#include "comm/board.h"

#include "comm/atomics.h"

namespace samebits {
namespace {

// The faults, and then each rank's block.
constexpr std::int64_t kBlockBytes = HeapLayout{}.block_bytes();
static_assert(kMaxWorldSize * sizeof(Fault) <= kHeapAlignment);

}  // namespace

std::shared_ptr<Block> Board::create() {
  auto memory = std::make_shared<SharedMemory>(kHeapAlignment + kMaxWorldSize * kBlockBytes);
  return find_block(memory->name().token, [&] { return memory; });
}

// Closing any descriptor of a file drops all of a process's marks on it, so its ranks share one.
Board::Board(const Block::Name& name, int rank, int world_size, Ranks elsewhere)
    : memory_(std::static_pointer_cast<SharedMemory>(
          find_block(name.token, [&] { return std::make_shared<SharedMemory>(name); }))),
      rank_(rank),
      world_size_(world_size),
      elsewhere_(elsewhere) {
  if (elsewhere.any()) memory_->hold_mark(rank, true);
}

HeapHandle Board::meeting_place() const {
  HeapHandle heap;
  heap.rank = rank_;
  heap.world_size = world_size_;
  for (int peer = 0; peer < world_size_; ++peer) {
    heap.blocks[peer] = memory_->data() + kHeapAlignment + peer * kBlockBytes;
  }
  return heap;
}

Fault& Board::fault_word(int rank) const { return reinterpret_cast<Fault*>(memory_->data())[rank]; }

Fault Board::declare(Fault fault) const {
  if (fault != Fault::kNone) shared::claim(fault_word(rank_), fault);
  return own_fault();
}

Fault Board::own_fault() const { return shared::acquire(fault_word(rank_)); }

void Board::notice_deaths() const {
  for (int peer = 0; peer < world_size_; ++peer) {
    if (!elsewhere_[peer] || memory_->is_held_elsewhere(peer)) continue;
    shared::claim(fault_word(peer), fault_of(Cause::kDied, peer));
  }
}

void Board::copy_faults(Status& status) const {
  for (int peer = 0; peer < world_size_; ++peer) {
    const Fault fault = shared::acquire(fault_word(peer));
    if (fault != Fault::kNone) shared::release(status.ranks[peer], fault);
  }
}

void Board::leave() const {
  declare(fault_of(Cause::kLeft, rank_));
  if (elsewhere_.any()) memory_->hold_mark(rank_, false);
}

bool Board::have_other_processes_left() const {
  for (int peer = 0; peer < world_size_; ++peer) {
    if (elsewhere_[peer] && memory_->is_held_elsewhere(peer)) return false;
  }
  return true;
}

}  // namespace samebits
