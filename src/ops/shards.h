#pragma once

#include <cstdint>
#include <string_view>

namespace samebits {

// Throws, with counts that would do, unless `shards` fits both K and the world. K is cut only at
// multiples of `group`.
void check_shards(std::string_view op, std::int64_t k, std::int64_t shards, int world_size = 1,
                  std::int64_t group = 1);

}  // namespace samebits
