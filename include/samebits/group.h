#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

#include "samebits/view.h"

namespace samebits {

inline constexpr int kMaxWorldSize = 16;

struct GroupOptions {
  Device device = Device::cpu();
  /// The most bytes that each rank sets aside for its peers to write to. A message that is larger
  /// goes in pieces, with the same bits.
  std::int64_t heap_size = std::int64_t{1} << 28;
  /// How long a rank waits for another before it throws.
  std::chrono::duration<double> timeout = std::chrono::seconds(600);
};

/// One rank's handle on a group. Every rank makes the same collective calls in the same order, on
/// contiguous tensors; if one differs, fails or is late, all throw an error that names it.
class SAMEBITS_API Group {
 public:
  class Member;  // private to the library
  explicit Group(std::unique_ptr<Member> member);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  int rank() const;
  int world_size() const;
  Device device() const;
  /// A stream of this rank's own. Ranks wait for one another on the GPU, so they cannot share one.
  Stream stream() const;

  /// Sums every rank's x[M, ...] by the tree over ranks, and gives this rank its ceil(M / W) rows.
  /// Rows past M are zero. `x` is bf16, fp16 or fp32, and `out` must not overlap it.
  void reduce_scatter(const View& out, const ConstView& x, Stream stream);

  /// Stacks every rank's x[M, ...] into out[W * M, ...], in the order of the ranks. `x` may be this
  /// rank's own rows of `out`.
  void all_gather(const View& out, const ConstView& x, Stream stream);

  /// Waits for this rank's stream and collectives, and throws if one of them gave up.
  void synchronize();

  /// `synchronize`, and then waits for every other rank to have done so.
  void barrier();

 private:
  std::unique_ptr<Member> member_;
};

/// The rows of M that each rank owns after a reduce-scatter.
constexpr std::int64_t rows_per_rank(std::int64_t rows, int world_size) {
  return rows / world_size + (rows % world_size != 0 ? 1 : 0);
}

/// Calls `body` on `world_size` threads, one for each rank, and waits for them. If a rank throws,
/// the others are released and the first exception is thrown here.
SAMEBITS_API void launch(const std::function<void(Group&)>& body, int world_size,
                         const GroupOptions& options = {});

}  // namespace samebits
