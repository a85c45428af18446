#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "samebits/activation.h"
#include "samebits/indices.h"
#include "samebits/quantize.h"
#include "samebits/view.h"

/// The steps of a mixture of experts. `route` gives each token its k choices of an expert.
/// `sort_by_expert` gives each choice a row, so that an expert's rows lie together.
/// `grouped_linear` multiplies each row by its expert's weight, and `combine` sums a token's rows.
///
/// `offsets` is [experts + 1], and expert e has the rows from offsets[e] up to offsets[e + 1]. It
/// is read on the device, so a CUDA graph follows it. The CPU refuses offsets that fall or are out
/// of range. A GPU cannot without a wait: it stays within the tensors, and the result is undefined.
namespace samebits {

inline constexpr std::int64_t kMaxExperts = 1024;
/// The most experts that a token chooses.
inline constexpr std::int64_t kMaxChoices = 32;
inline constexpr std::int64_t kMaxExpertShards = 64;

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid };

struct RouteOptions {
  Scoring scoring = Scoring::kSoftmax;
  /// Whether a token's chosen scores are divided by their sum.
  bool renormalize = true;
  /// [experts]. It is added to the scores for choosing, and is not part of the weights.
  std::optional<ConstView> bias = std::nullopt;
  /// Multiplies the weights. It is rounded to fp32.
  double scale = 1;
};

/// Chooses the k best experts for each row of logits[tokens, experts], best first. A tie goes to
/// the lower expert, and a NaN counts as the best. `weights` is contiguous fp32 [tokens, k], and
/// `experts` has as many elements on the same device.
SAMEBITS_API void route(const View& weights, std::span<std::int64_t> experts,
                        const ConstView& logits, Stream stream, const RouteOptions& options = {});

/// Where `sort_by_expert` writes, on the operation's device.
struct ExpertRows {
  /// [experts + 1].
  std::span<std::int32_t> offsets;
  /// [tokens * k]: the token of each row, or -1 past the last expert's.
  std::span<std::int32_t> tokens;
  /// [tokens * k]: the row of each choice, or -1 if it has none.
  std::span<std::int32_t> places;
};

struct SortOptions {
  /// The expert that offsets[0] is for. A choice of an expert that has no offset gets no row.
  std::int64_t first_expert = 0;
  /// `sort_by_expert_workspace_bytes` on the device, aligned to 16 bytes.
  std::span<std::byte> workspace = {};
};

/// `choices` is [tokens, k]. An expert's rows are in the order of their tokens.
SAMEBITS_API void sort_by_expert(const ExpertRows& out, const IndexView& choices, Stream stream,
                                 const SortOptions& options = {});
SAMEBITS_API std::int64_t sort_by_expert_workspace_bytes(const IndexView& choices,
                                                         std::int64_t experts);

/// out[r] = x[tokens[r]], or zeros where that is out of range.
SAMEBITS_API void gather_rows(const View& out, const ConstView& x, const IndexView& tokens,
                              Stream stream);

struct GroupedOptions {
  /// [experts, N]. It is added before rounding.
  std::optional<ConstView> bias = std::nullopt;
  /// If given, the product is of `gather_rows` of x.
  std::optional<IndexView> tokens = std::nullopt;
  /// A gated activation to apply to the result, which then has N / 2 columns.
  std::optional<Activation> gate = std::nullopt;
  /// Whether the rows of no expert become zeros. If not, they may hold anything.
  bool clears = true;
  /// `grouped_linear_workspace_bytes` on the device, aligned to 16 bytes.
  std::span<std::byte> workspace = {};
};

/// out[rows, N] of x[rows, K] and weight[experts, N, K]. Each row has the bits that `linear` gives
/// it with its expert's weight. A quantized weight is Scheme::kBlock, and x is then plain or
/// Scheme::kGroup.
SAMEBITS_API void grouped_linear(const View& out, const Operand& x, const Operand& weight,
                                 const IndexView& offsets, Stream stream,
                                 const GroupedOptions& options = {});
SAMEBITS_API std::int64_t grouped_linear_workspace_bytes(const View& out, const Operand& x,
                                                         const Operand& weight,
                                                         const IndexView& offsets,
                                                         const GroupedOptions& options = {});

/// of_weight[e] = gradient[e's rows, N]^T @ x[e's rows, K], with the bits of `matmul`.
SAMEBITS_API void grouped_weight_gradient(const View& of_weight, const ConstView& gradient,
                                          const ConstView& x, const IndexView& offsets,
                                          Stream stream);

struct CombineOptions {
  /// fp32 [tokens, k], or 1 for every choice.
  std::optional<ConstView> weights = std::nullopt;
  /// The experts are cut into this many equal runs. A token's rows within a run are summed in fp32,
  /// in order, and rounded. The tree joins the runs, exactly as ranks that held them would.
  std::int64_t shards = 1;
};

/// out[token] = the sum of weight * rows[place] over its choices. `places` is [tokens, k], and a
/// place out of range is skipped. `out` has the type of `rows`.
SAMEBITS_API void combine(const View& out, const ConstView& rows, const IndexView& places,
                          const IndexView& offsets, Stream stream,
                          const CombineOptions& options = {});

struct CombineGradients {
  /// Zeros in the rows of no expert. Each other row has to be the place of one choice.
  View of_rows;
  /// fp32 [tokens, k].
  View of_weights;
};

SAMEBITS_API void combine_backward(const CombineGradients& out, const ConstView& gradient,
                                   const ConstView& rows, const IndexView& places,
                                   const IndexView& offsets, const ConstView& weights,
                                   Stream stream);

}  // namespace samebits
