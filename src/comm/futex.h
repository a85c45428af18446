// Sleeps on a flag until a peer changes it. The peer may be a thread of any process.
#pragma once

#include <cstdint>

namespace samebits {

// Linux compares 32 bits, so only a change in the flag's upper half counts. It may return early.
void sleep_while_flag_is(std::uint64_t& flag, std::uint64_t seen, std::int64_t most_ns);

void wake_sleeper(std::uint64_t& flag);

}  // namespace samebits
