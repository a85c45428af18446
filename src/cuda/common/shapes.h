// The sizes that every tensor core fixes, for host and device code.
#pragma once

namespace samebits::gpu {

// Of the results that one warp holds.
inline constexpr int kWarpRows = 16;

}  // namespace samebits::gpu
