#include "ops/shards.h"

#include <fmt/ranges.h>

#include <bit>
#include <vector>

#include "core/fail.h"
#include "samebits/matmul.h"

namespace samebits {
namespace {

// The few counts nearest to `shards` that `fits` accepts, as "use 4, 8 or 16".
template <class Fits>
std::string suggest_shards(std::int64_t shards, Fits fits) {
  std::vector<std::int64_t> counts;
  for (std::int64_t count = 1; count <= kMaxShards; ++count) {
    if (!fits(count)) continue;
    if (counts.size() == 3) {
      if (counts.back() > shards) break;
      counts.erase(counts.begin());
    }
    counts.push_back(count);
  }
  if (counts.empty()) return "no number of shards fits both K and this world";
  const std::int64_t last = counts.back();
  counts.pop_back();
  return counts.empty() ? formatted("use {}", last)
                        : formatted("use {} or {}", fmt::join(counts, ", "), last);
}

bool keeps_order(std::int64_t shards, int world_size) {
  return world_size == 1 || (shards % world_size == 0 &&
                             std::has_single_bit(static_cast<std::uint64_t>(shards / world_size)));
}

}  // namespace

void check_shards(std::string_view op, std::int64_t k, std::int64_t shards, int world_size,
                  std::int64_t group) {
  if (shards < 1 || shards > kMaxShards) fail(op, "shards={}; use 1 to {}", shards, kMaxShards);
  const auto divides = [&](std::int64_t count) { return count == 1 || k % (count * group) == 0; };
  const auto fits = [&](std::int64_t count) {
    return divides(count) && keeps_order(count, world_size);
  };
  if (fits(shards)) return;
  const std::string way_out = suggest_shards(shards, fits);
  if (k % shards != 0) fail(op, "shards={} does not divide K={}; {}", shards, k, way_out);
  if (!divides(shards)) {
    fail(op, "shards={} cuts K={} inside a group of {} that shares a scale; {}", shards, k, group,
         way_out);
  }
  if (shards % world_size != 0) {
    fail(op, "shards={} cannot be dealt evenly to {} ranks; {}", shards, world_size, way_out);
  }
  fail(op, "shards={} over {} ranks leaves {} on each, which changes the order of the sum; {}",
       shards, world_size, shards / world_size, way_out);
}

std::int64_t shards_per_rank(std::int64_t k, std::int64_t shards, int world_size) {
  if (world_size < 1) fail("linear", "world_size={}; it must be at least 1", world_size);
  check_shards("linear", k, shards, world_size);
  return shards / world_size;
}

}  // namespace samebits
