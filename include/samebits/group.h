#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "samebits/quantize.h"
#include "samebits/tensor.h"
#include "samebits/view.h"

namespace samebits {

inline constexpr int kMaxWorldSize = 16;

struct GroupOptions {
  /// This rank's. The ranks of a group are all on the CPU, or all on GPUs.
  Device device = Device::cpu();
  /// The most bytes that each rank sets aside for its peers to read, beside at most 300 KiB of
  /// flags. A message that is larger goes in pieces, with the same bits. The same on every rank.
  std::int64_t heap_size = std::int64_t{1} << 28;
  /// How long a rank waits for another before it gives up.
  std::chrono::duration<double> timeout = std::chrono::seconds(600);
  /// Sets all of `heap_size` aside, and three quarters of it or more for `Group::empty`.
  bool holds_tensors = false;
  /// Asked every few milliseconds, on the caller's thread, while a call waits on the host. If it
  /// returns true, this rank gives up.
  std::function<bool()> interrupted = nullptr;
};

/// How ranks reach one another before they have a heap: an all-gather on the host, such as
/// `MPI_Allgather`. Each passes as many bytes as the others, and gets all of them in rank order.
using Rendezvous = std::function<void(std::span<const std::byte> own, std::span<std::byte> all)>;

struct ReduceOptions {
  /// The type of the tree's sums: fp32, which is rounded once at the end, or by default x's own.
  std::optional<DType> accumulate = std::nullopt;
};

struct ReduceNormOptions {
  /// As in `NormOptions`.
  std::optional<ConstView> weight = std::nullopt;
  double eps = 1e-6;
  /// Both or neither, in the shape of this rank's rows: total = sum + residual is what is
  /// normalized. They may be one tensor.
  std::optional<ConstView> residual = std::nullopt;
  std::optional<View> total = std::nullopt;
  /// Whether `out` has x's rows, in place of this rank's.
  bool gather = false;
  /// As in `ReduceOptions`.
  std::optional<DType> accumulate = std::nullopt;
  /// Memory on the device, of `Group::reduce_scatter_norm_workspace_bytes` and aligned to 16.
  std::span<std::byte> workspace = {};
};

struct ParallelLinearOptions {
  /// [N]. Every rank passes all of it, and it is added once.
  std::optional<ConstView> bias = std::nullopt;
  /// Memory on the device, of the call's `_workspace_bytes` and aligned to 16.
  std::span<std::byte> workspace = {};
};

/// One rank's handle on a group of threads or processes on one machine. Every rank makes the same
/// collective calls in the same order, on contiguous tensors. Sums are of bf16, fp16 or fp32, and
/// follow the tree over ranks.
///
/// If a rank is late, dies, leaves or asks for something else, the others give up: the call fills
/// its output with NaN, and it or else `synchronize` and every later call throw an error that names
/// that rank.
class SAMEBITS_API Group {
 public:
  /// Joins a group. Every rank calls this, and if one cannot join, all throw. `rendezvous` is not
  /// used afterwards.
  Group(int rank, int world_size, const Rendezvous& rendezvous, const GroupOptions& options = {});

  class Member;  // private to the library
  explicit Group(std::unique_ptr<Member> member);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  /// Waits for this rank's collectives, and leaves.
  ~Group();

  int rank() const;
  int world_size() const;
  Device device() const;
  /// A stream of this rank's own. Ranks wait for one another on the GPU, so they cannot share one.
  Stream stream() const;

  /// A tensor in the heap, which peers read where it lies. This is collective, needs
  /// `holds_tensors`, and its room is never used again. It stays valid if the group goes first.
  Tensor empty(const Dims& shape, DType dtype);

  /// Sums every rank's x. `out` may be `x`.
  void all_reduce(const View& out, const ConstView& x, Stream stream,
                  const ReduceOptions& options = {});

  /// Sums every rank's x[M, ...], and gives this rank its ceil(M / W) rows. Rows past M are zero.
  /// `out` may be this rank's own rows of `x`.
  void reduce_scatter(const View& out, const ConstView& x, Stream stream,
                      const ReduceOptions& options = {});

  /// The same for integers on the group's device, which add modulo 2^64. If the call gives up,
  /// `out` has numbers that `read_sums` takes for an overflow.
  void reduce_scatter_integers(std::span<std::int64_t> out, std::span<const std::int64_t> x,
                               Stream stream);

  /// Stacks every rank's x[M, ...] into out[W * M, ...], in the order of the ranks. `x` may be this
  /// rank's own rows of `out`.
  void all_gather(const View& out, const ConstView& x, Stream stream);

  /// `reduce_scatter` of x[M, ..., N], the residual, `rms_norm` and `all_gather`, with their bits.
  /// If N is a multiple of 8, then the weight, residual, total and out must start at multiples of
  /// 8 elements or of 16 bytes.
  void reduce_scatter_norm(const View& out, const ConstView& x, Stream stream,
                           const ReduceNormOptions& options = {});

  /// What `quantize` would make of that `out`. With `gather`, a Scheme::kTensor may have W scales:
  /// each rank's rows then have their own, as they would without `gather`.
  void reduce_scatter_norm(const QuantizedView& out, const ConstView& x, Stream stream,
                           const ReduceNormOptions& options = {});

  /// It is 0 where one kernel does it all. `scheme` is that of `out`, if it is quantized.
  std::int64_t reduce_scatter_norm_workspace_bytes(const ConstView& x, std::optional<Scheme> scheme,
                                                   bool gather) const;

  /// The sum over ranks of x[..., K] @ weight[N, K]^T, where each has its slice of K. `shards` is
  /// that of the whole layer, and the result has the bits of one rank's `linear` with it. Strides
  /// and alignment may differ between ranks.
  void linear_all_reduce(const View& out, const Operand& x, const Operand& weight,
                         std::int64_t shards, Stream stream,
                         const ParallelLinearOptions& options = {});

  /// This rank's rows of that, as `reduce_scatter` divides and pads them.
  void linear_reduce_scatter(const View& out, const Operand& x, const Operand& weight,
                             std::int64_t shards, Stream stream,
                             const ParallelLinearOptions& options = {});

  /// What `linear` needs for x, and copies of any tensors whose strides or addresses the one kernel
  /// cannot take. Where no one kernel does it all, partial sums that are no larger than the heap.
  std::int64_t linear_all_reduce_workspace_bytes(const View& out, const Operand& x,
                                                 const Operand& weight, std::int64_t shards,
                                                 const ParallelLinearOptions& options = {}) const;
  std::int64_t linear_reduce_scatter_workspace_bytes(
      const View& out, const Operand& x, const Operand& weight, std::int64_t shards,
      const ParallelLinearOptions& options = {}) const;

  /// Waits for this rank's stream and collectives, and throws if one of them gave up.
  void synchronize();
  /// The same, and for `stream`, on which a graph may have replayed collectives.
  void synchronize(Stream stream);

  /// `synchronize`, and then waits for every other rank to have done so.
  void barrier();

  /// Gives up, and tells the others that this rank has failed. Any thread may call it.
  void abandon();

 private:
  std::unique_ptr<Member> member_;
};

/// The rows of M that each rank owns after a reduce-scatter.
constexpr std::int64_t rows_per_rank(std::int64_t rows, int world_size) {
  return rows / world_size + (rows % world_size != 0 ? 1 : 0);
}

/// Calls `body` on `world_size` threads, one for each rank, and waits for them. If a rank throws,
/// the others' calls of the group throw too, and once all have returned the first exception is
/// thrown here. These ranks compare their calls before they start them, so they can go on after
/// they have disagreed.
SAMEBITS_API void launch(const std::function<void(Group&)>& body, int world_size,
                         const GroupOptions& options = {});

/// `launch`, with a rank on each of `devices` in place of `options.device`. One may be named twice.
SAMEBITS_API void launch_on(const std::function<void(Group&)>& body,
                            std::span<const Device> devices, const GroupOptions& options = {});

/// What `all_reduce` would give if rank r had parts[r], for any number of parts: for programs that
/// move the bytes themselves. Both are contiguous.
SAMEBITS_API void sum_parts(const View& out, const ConstView& parts, Stream stream,
                            const ReduceOptions& options = {});

}  // namespace samebits
