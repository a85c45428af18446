#pragma once

#include <cstdint>
#include <string>

#include "arith/portable.h"
#include "comm/request.h"
#include "samebits/group.h"

namespace samebits {

// Why a rank takes no further part, and whose doing that is. A rank that gives up for a peer's
// fault passes that on unchanged, so all name the same one. Of several, the greatest is the cause.
enum class Fault : std::uint32_t { kNone };

enum class Cause : std::uint8_t {
  kNone,
  kLeft,
  kLate,
  kDisagreed,
  kOverlapped,
  kFailed,
  kInterrupted,
  kDied,
};

SAMEBITS_HD Fault fault_of(Cause cause, int rank) {
  return static_cast<Fault>(static_cast<int>(cause) << 8 | rank);
}
SAMEBITS_HD Cause cause_of(Fault fault) { return static_cast<Cause>(static_cast<int>(fault) >> 8); }
SAMEBITS_HD int rank_of(Fault fault) { return static_cast<int>(fault) & 0xFF; }

// What a rank's host and its kernels tell each other while they run. It is in the host's memory.
struct Status {
  // From the kernels: the first fault, and for a disagreement what each side asked for.
  Fault fault = Fault::kNone;
  Request ours;
  Request theirs;
  // From the host: what each rank, this one included, is known to have given up for.
  Fault ranks[kMaxWorldSize] = {};
};

// As `rank` sees it, whose timeout is `seconds`. A disagreement is the one that `status` has.
std::string describe(Fault fault, const Status& status, int rank, double seconds);

}  // namespace samebits
