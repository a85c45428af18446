#include "samebits/group.h"

#include "comm/member.h"
#include "core/fail.h"
#include "ops/backends.h"

namespace samebits {

Group::Group(int rank, int world_size, const Rendezvous& rendezvous, const GroupOptions& options) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    fail("Group", "world_size={}; use 1 to {}", world_size, kMaxWorldSize);
  }
  if (rank < 0 || rank >= world_size) fail("Group", "rank={}; use 0 to {}", rank, world_size - 1);
  if (!rendezvous) fail("Group", "the rendezvous is empty");
  member_ = std::make_unique<Member>(Member::Origin::kJoined, rank, world_size, rendezvous, options,
                                     backend_for);
}

Group::Group(std::unique_ptr<Member> member) : member_(std::move(member)) {}

Group::~Group() {
  if (member_->is_inherited()) std::ignore = member_.release();
}

int Group::rank() const { return member_->heap().rank; }
int Group::world_size() const { return member_->heap().world_size; }
Device Group::device() const { return member_->device(); }
Stream Group::stream() const { return member_->stream(); }

Tensor Group::empty(const Dims& shape, DType dtype) { return member_->empty(shape, dtype); }

void Group::synchronize() { synchronize(stream()); }
void Group::synchronize(Stream stream) { member_->synchronize("synchronize", stream); }
void Group::barrier() { member_->barrier({}); }
void Group::abandon() { member_->abandon(); }

}  // namespace samebits
