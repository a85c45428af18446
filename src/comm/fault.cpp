#include "comm/fault.h"

#include "core/format.h"

namespace samebits {
namespace {

std::string what_it_did(Cause cause, const Status& status, int rank, double seconds) {
  switch (cause) {
    case Cause::kLeft:
      return "has already returned, or closed the group";
    case Cause::kLate:
      return formatted("did not arrive within {:g} s", seconds);
    case Cause::kDisagreed:
      if (status.theirs.digest == status.ours.digest) {
        return formatted("replayed another graph's {} than rank {}", to_string(status.ours), rank);
      }
      if (to_string(status.theirs) == to_string(status.ours)) {
        return formatted(
            "asked for {} as rank {} did, but with other shards, operands of another shape or "
            "type, or less workspace than they need",
            to_string(status.ours), rank);
      }
      return formatted("asked for {}, but rank {} for {}", to_string(status.theirs), rank,
                       to_string(status.ours));
    case Cause::kOverlapped:
      return "ran two collectives of one group at once; order them, or give each its own group";
    case Cause::kInterrupted:
      return "was interrupted";
    case Cause::kDied:
      return "has died";
    default:
      return "has failed";
  }
}

}  // namespace

std::string describe(Fault fault, const Status& status, int rank, double seconds) {
  return formatted("rank {} {}", rank_of(fault),
                   what_it_did(cause_of(fault), status, rank, seconds));
}

}  // namespace samebits
