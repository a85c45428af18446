#include "cli/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/format.h"

namespace samebits::cli {

std::string digest_of(const std::vector<ConstView>& parts) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const ConstView& part : parts) {
    if (part.count() > 0) XXH3_128bits_update(&state, part.data, part.bytes());
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return formatted("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace samebits::cli
