#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "samebits/indices.h"
#include "samebits/view.h"

/// Sums that no order can change, for the gradients of weights. Each term is worked out alone in
/// fp32, rounded to a whole number of units, and added as a 64-bit integer. So terms may be dealt
/// to calls, ranks and devices in any way. `Group::reduce_scatter_integers` joins the ranks' sums.
namespace samebits {

/// A term of 2^56 units or more overflows, and so does a total of 2^62.
inline constexpr int kTermBits = 56;
inline constexpr int kTotalBits = 62;
inline constexpr int kLeastUnitExponent = -100;

/// Contiguous integers in somebody else's memory. All of it is zero to start with.
struct ExactSums {
  std::int64_t* data = nullptr;
  /// It becomes 1 once a term has overflowed or was not finite. The sums then mean nothing.
  std::int64_t* overflow = nullptr;
  Device device;
  Dims shape;
  /// The unit is 2 to this power, which is from kLeastUnitExponent to 0.
  int unit_exponent = -44;
};

/// For each group and sequence, adds the term gradient[its rows, N]^T @ x[its rows, K] to
/// sums[group], with the bits of `matmul` in fp32. Both matrices are bf16, or both fp16.
///
/// `sums` is [groups, N, K], where a group is an expert or the one dense weight. `starts` and
/// `ends` are [groups, sequences], and are read on the device. They are clamped to the rows.
SAMEBITS_API void add_products(const ExactSums& sums, const ConstView& gradient, const ConstView& x,
                               const IndexView& starts, const IndexView& ends, Stream stream);

struct RowTermOptions {
  /// [rows]: the row of the sums that each goes to. One that is out of range is skipped. Without
  /// them, all go to the first.
  std::optional<IndexView> targets = std::nullopt;
  /// Like `terms`, which are multiplied by them in fp32.
  std::optional<ConstView> factors = std::nullopt;
};

/// Adds each value of terms[rows, N] to sums[targets, N], as for a bias or an embedding table.
SAMEBITS_API void add_rows(const ExactSums& sums, const ConstView& terms, Stream stream,
                           const RowTermOptions& options = {});

/// Rounds each sum to fp32, and then to the type of the contiguous `out`. It is NaN if it has
/// overflowed, and all are if a term has.
SAMEBITS_API void read_sums(const View& out, const ExactSums& sums, Stream stream);

/// A sum of squares is three integers, which count 1, 2^21 and 2^42 units.
inline constexpr int kSquareLimbs = 3;
inline constexpr int kSquareLimbBits = 21;

/// Adds the squares of the contiguous x to `limbs`, which are on its device. `largest` is one fp32
/// number there: the greatest magnitude in all the tensors that will be added. If 2^e is that
/// rounded down to a power of two from 2^-126 to 2^126, the unit is 2^(2e - 58).
SAMEBITS_API void add_squares(std::span<std::int64_t> limbs, const ConstView& x,
                              const ConstView& largest, Stream stream);

/// A checksum of each row of x[rows, N], in `out`, which is on its device. The values are widened
/// to fp32, and the upper halves of each two make a signed 32-bit word, as do the lower halves. The
/// checksum is the sum of each word times its factor, modulo 2^64.
///
/// `factors` is [2, N / 2 rounded up], for the upper and the lower words. For bf16 it has only the
/// first row.
SAMEBITS_API void row_checksums(std::span<std::int64_t> out, const ConstView& x,
                                const IndexView& factors, Stream stream);

}  // namespace samebits
