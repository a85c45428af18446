// What a rank makes of a collective's pieces on the CPU.
#include "cpu/targets.h"

#include <cstring>
#include <vector>

#include "arith/quantization.h"
#include "arith/tree.h"
#include "comm/host_team.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/collective.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

// Few enough values that the tree's pending sums stay in the first cache.
constexpr int kRun = 1024;

// Sets `to` to the tree of part(0) to part(count - 1), each `size` values, summed in Sum. It may be
// one of them.
template <class Sum, class T, class Part>
void sum_run(T* to, std::int64_t count, int size, Part part) {
  // Two for each level: a sum is never written over one of its terms.
  alignas(64) Sum buffers[2 * (kPartLevels + 1)][kRun];
  const Sum* stack[kPartLevels + 1] = {};
  const auto spare = [&](int level) {
    return buffers[2 * level + (stack[level] == buffers[2 * level])];
  };
  for (std::int64_t index = 0; index < count; ++index) {
    const arith::TreeStep step(index, count);
    if constexpr (std::is_same_v<Sum, T>) {
      stack[step.pending] = part(index);
    } else {
      Sum* HWY_RESTRICT wide = spare(step.pending);
      const T* HWY_RESTRICT from = part(index);
      for (int i = 0; i < size; ++i) wide[i] = arith::widen(from[i]);
      stack[step.pending] = wide;
    }
    for (int level = step.pending - 1; level >= step.slot; --level) {
      Sum* HWY_RESTRICT sums = spare(level);
      const Sum* HWY_RESTRICT left = stack[level];
      const Sum* HWY_RESTRICT right = stack[level + 1];
      for (int i = 0; i < size; ++i) sums[i] = arith::add(left[i], right[i]);
      stack[level] = sums;
    }
  }
  if constexpr (std::is_same_v<Sum, T>) {
    std::memmove(to, stack[0], size * sizeof(T));
  } else {
    for (int i = 0; i < size; ++i) to[i] = arith::narrow<T>(stack[0][i]);
  }
}

// The same for any size, where part(index) is where a part starts.
template <class Part>
void sum(void* to, DType dtype, bool widens, std::int64_t count, std::int64_t size, Part part) {
  with_float(dtype, [&]<class T>(T) HWY_ATTR {
    for (std::int64_t first = 0; first < size; first += kRun) {
      const int length = static_cast<int>(lesser(size - first, kRun));
      const auto run = [&](std::int64_t index) {
        return reinterpret_cast<const T*>(part(index)) + first;
      };
      T* sums = static_cast<T*>(to) + first;
      widens ? sum_run<float>(sums, count, length, run) : sum_run<T>(sums, count, length, run);
    }
  });
}

// What lies past the end of x is zero.
void sum_piece(const Piece& piece, std::byte* to) {
  const Collective& call = piece.call;
  const Extent extent = piece.of(call.x);
  sum(to, call.x.dtype, call.widens, piece.world_size, extent.real_bytes / size_of(call.x.dtype),
      [&](std::int64_t peer) { return piece.inbound.sources[peer]; });
  std::memset(to + extent.real_bytes, 0, extent.bytes - extent.real_bytes);
}

void add_integers(const Piece& piece) {
  const Extent extent = piece.of(piece.call.x);
  auto* HWY_RESTRICT sums = reinterpret_cast<std::uint64_t*>(piece.target(Collective::kData));
  std::memset(sums, 0, extent.bytes);
  for (int peer = 0; peer < piece.world_size; ++peer) {
    const auto* terms = reinterpret_cast<const std::uint64_t*>(piece.inbound.sources[peer]);
    for (int i = 0; i < extent.real_bytes / 8; ++i) sums[i] += terms[i];
  }
}

void measure_rows(float* scales, const RowProblem& norm) {
  with_float(norm.out.dtype, [&]<class T>(T) HWY_ATTR {
    for (std::int64_t row = 0; row < norm.rows.count; ++row) {
      const T* values = static_cast<const T*>(norm.out.data) + row * norm.width;
      std::uint32_t amax = 0;
      for (std::int64_t i = 0; i < norm.width; ++i) {
        amax = greater(amax, arith::magnitude_bits(arith::widen(values[i])));
      }
      scales[row] = arith::scale_of<float>(amax);
    }
  });
}

// The sums go through the cache to the row kernel itself.
void normalize(const Piece& piece) {
  const Collective& call = piece.call;
  const Extent extent = piece.of(call.x);
  thread_local std::vector<std::byte> sums;
  sums.resize(extent.bytes);
  sum_piece(piece, sums.data());

  RowProblem norm = *call.norm;
  norm.x.data = sums.data();
  norm.out.data = piece.target(Collective::kData);
  const auto& scale = call.outputs[Collective::kScale];
  if (scale.data != nullptr) norm.summary.data = piece.target(Collective::kScale);
  if (norm.total.data != nullptr) {
    const std::int64_t start = piece.of(call.outputs[Collective::kTotal]).start;
    norm.second.data = static_cast<const std::byte*>(norm.second.data) + start;
    norm.total.data = piece.target(Collective::kTotal);
  }
  norm.rows.append(
      extent.bytes / call.x.unit_bytes,
      {norm.width, norm.width, norm.width, norm.width, scale.unit_bytes / size_of(scale.dtype)});
  rows(norm);
  if (norm.sink == RowProblem::Sink::kStore && scale.data != nullptr) {
    measure_rows(static_cast<float*>(norm.summary.data), norm);
  }
}

void encode(const Piece& piece) {
  const Collective& call = piece.call;
  float scale = arith::from_bits(piece.scale_bits());
  if (piece.index == 0) std::memcpy(piece.target(Collective::kScale), &scale, sizeof(scale));
  RowProblem problem;
  problem.sink = RowProblem::Sink::kQuantize;
  problem.scheme = Scheme::kStatic;
  problem.width = piece.of(call.x).bytes / size_of(call.x.dtype);
  problem.x = {piece.inbound.sources[piece.rank], call.x.dtype, 1};
  problem.out = {piece.target(Collective::kData), DType::kFloat8E4M3, 1};
  problem.summary = {&scale, DType::kFloat32, 0};
  rows(problem);
}

}  // namespace

void combine_piece(const Piece& piece) {
  const FloatEnvironment environment;
  switch (piece.call.work) {
    case Collective::Work::kCopy:
      return HostTeam::copy(piece.world_size, 0, [&](int peer) { return piece.copy_from(peer); });
    case Collective::Work::kSum:
      return sum_piece(piece, piece.target(Collective::kData));
    case Collective::Work::kNormalize:
      return normalize(piece);
    case Collective::Work::kEncode:
      return encode(piece);
    case Collective::Work::kAddIntegers:
      return add_integers(piece);
  }
}

void sum_all_parts(const PartsProblem& p) {
  constexpr std::int64_t kValuesPerTask = 1 << 16;
  const std::int64_t size = size_of(p.dtype);
  in_runs(p.elements, kValuesPerTask, [&](std::int64_t first, std::int64_t end) {
    sum(static_cast<std::byte*>(p.out) + first * size, p.dtype, p.widens, p.count, end - first,
        [&](std::int64_t part) {
          return static_cast<const std::byte*>(p.parts) + (part * p.elements + first) * size;
        });
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(combine_piece);
HWY_EXPORT(sum_all_parts);

void combine(const Piece& piece) { HWY_DYNAMIC_DISPATCH(combine_piece)(piece); }
void sum_parts(const PartsProblem& problem) { HWY_DYNAMIC_DISPATCH(sum_all_parts)(problem); }

}  // namespace samebits::cpu
#endif
