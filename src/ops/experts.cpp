// The steps around a mixture of experts' products.
#include "samebits/experts.h"

#include <cmath>

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/expert_checks.h"
#include "ops/workspace.h"

namespace samebits {
namespace {

void check_expert_count(const Checks& check, std::int64_t experts) {
  if (experts < 1 || experts > kMaxExperts) {
    fail(check.op(), "there are {} experts; expected 1 to {}", experts, kMaxExperts);
  }
}

void check_row_count(const Checks& check, std::int64_t rows) {
  if (rows > kMostExpertRows) {
    fail(check.op(), "there are {} rows; the most is {}, so split the tokens", rows,
         kMostExpertRows);
  }
}

// Integers for each of a token's choices.
Indices checked_choices(const Checks& check, std::string_view name, const IndexView& view) {
  check_rank(check, name, view.shape, 2, "[tokens, k]");
  if (view.shape[1] < 1 || view.shape[1] > kMaxChoices) {
    fail(check.op(), "{} has shape {}; expected [tokens, k], with k from 1 to {}", name,
         to_string(view.shape), kMaxChoices);
  }
  check_row_count(check, element_count(view.shape));
  return check.indices(name, view, view.shape);
}

ChosenRows checked_rows(const Checks& check, const ConstView& rows, const IndexView& places,
                        const IndexView& offsets, const std::optional<ConstView>& weights) {
  check_matrix(check, "rows", rows, "[rows, width]");
  ChosenRows chosen;
  chosen.rows = matrix_of(rows);
  chosen.places = checked_choices(check, "places", places);
  chosen.groups = checked_groups(check, offsets, rows.shape[0]);
  chosen.tokens = places.shape[0];
  chosen.k = static_cast<int>(places.shape[1]);
  chosen.width = rows.shape[1];
  if (weights) {
    check.input("weights", *weights);
    check.shape("weights", *weights, places.shape);
    check.dtype("weights", *weights, DType::kFloat32);
    chosen.weights = matrix_of(*weights);
  }
  return chosen;
}

}  // namespace

void check_rank(const Checks& check, std::string_view name, const Dims& shape, int rank,
                std::string_view layout) {
  if (shape.size() != rank) {
    fail(check.op(), "{} has shape {}; expected {}", name, to_string(shape), layout);
  }
}

void check_matrix(const Checks& check, std::string_view name, const ConstView& view,
                  std::string_view layout) {
  check.input(name, view);
  check_rank(check, name, view.shape, 2, layout);
  check.floating(name, view);
}

Groups checked_groups(const Checks& check, const IndexView& offsets, std::int64_t rows) {
  check_rank(check, "offsets", offsets.shape, 1, "[experts + 1]");
  const std::int64_t experts = offsets.shape[0] - 1;
  check_expert_count(check, experts);
  check_row_count(check, rows);
  const Indices found = check.indices("offsets", offsets, offsets.shape);
  for (std::int64_t i = 0; check.device() == Device::cpu() && i <= experts; ++i) {
    const std::int64_t least = i == 0 ? 0 : found.at(i - 1);
    if (found.at(i) < least || found.at(i) > rows) {
      fail(check.op(), "offsets[{}] is {}; expected {} to {}, since they rise within the rows", i,
           found.at(i), least, rows);
    }
  }
  return {found, static_cast<int>(experts), static_cast<int>(rows)};
}

GatherProblem gather_problem(const View& out, const ConstView& x, const Indices& tokens) {
  return {matrix_of(out), matrix_of(x), tokens, out.shape[0], x.shape[0], x.shape[1]};
}

void clear_other_rows(const View& out, const Groups& groups, Stream stream) {
  if (out.count() == 0) return;
  backend_for(out.device).expert_step(ClearProblem{matrix_of(out), groups, out.shape[1]}, stream);
}

void route(const View& weights, std::span<std::int64_t> experts, const ConstView& logits,
           Stream stream, const RouteOptions& options) {
  const Checks check("route", logits.device);
  check_matrix(check, "logits", logits, "[tokens, experts]");
  check_expert_count(check, logits.shape[1]);
  check_rank(check, "weights", weights.shape, 2, "[tokens, k]");
  const std::int64_t k = weights.shape[1];
  if (const std::int64_t most = lesser(logits.shape[1], kMaxChoices); k < 1 || k > most) {
    fail(check.op(), "k={} of {} experts; expected 1 to {}", k, logits.shape[1], most);
  }
  check.output("weights", weights, {logits.shape[0], k});
  check.dtype("weights", weights, DType::kFloat32);
  check.contiguous("weights", weights);
  check.apart(weights, "logits", logits);
  if (options.scoring != Scoring::kSoftmax && options.scoring != Scoring::kSigmoid) {
    fail(check.op(), "scoring is {}; expected kSoftmax or kSigmoid",
         static_cast<int>(options.scoring));
  }
  RouteProblem p;
  p.router = {options.scoring, options.renormalize, to_fp32(options.scale)};
  if (!std::isnormal(p.router.scale) || p.router.scale < 0.0F) {
    fail(check.op(), "scale={}; it must be above 0, and finite in fp32", options.scale);
  }
  if (const auto& bias = options.bias) {
    check.input("bias", *bias);
    check.floating("bias", *bias);
    check.shape("bias", *bias, {logits.shape[1]});
    p.bias = {bias->data, bias->dtype, 0, bias->strides[0]};
  }
  p.logits = matrix_of(logits);
  p.tokens = logits.shape[0];
  p.experts = static_cast<int>(logits.shape[1]);
  p.k = static_cast<int>(k);
  p.weights = static_cast<float*>(weights.data);
  p.choices = check.results("experts", experts, weights.count(), "choices");
  if (p.tokens > 0) backend_for(check.device()).expert_step(p, stream);
}

std::int64_t sort_by_expert_workspace_bytes(const IndexView& choices, std::int64_t experts) {
  check_expert_count(Checks("sort_by_expert", choices.device), experts);
  const int chunks = SortProblem::chunks(element_count(choices.shape));
  return choices.device == Device::cpu() || chunks == 1 ? 0 : chunks * experts * 4;
}

void sort_by_expert(const ExpertRows& out, const IndexView& choices, Stream stream,
                    const SortOptions& options) {
  const Checks check("sort_by_expert", choices.device);
  const std::int64_t experts = std::ssize(out.offsets) - 1;
  Workspace::checked(check, options.workspace, sort_by_expert_workspace_bytes(choices, experts),
                     {});
  if (options.first_expert < 0 || options.first_expert > kMostExpertRows) {
    fail(check.op(), "first_expert={}; expected 0 to {}", options.first_expert, kMostExpertRows);
  }
  SortProblem p;
  p.choices = checked_choices(check, "choices", choices);
  p.count = static_cast<int>(element_count(choices.shape));
  p.k = static_cast<int>(choices.shape[1]);
  p.first_expert = options.first_expert;
  p.experts = static_cast<int>(experts);
  p.offsets = out.offsets.data();
  p.tokens = check.results("tokens", out.tokens, p.count, "choices");
  p.places = check.results("places", out.places, p.count, "choices");
  p.chunk_counts = reinterpret_cast<std::int32_t*>(options.workspace.data());
  backend_for(check.device()).expert_step(p, stream);
}

void gather_rows(const View& out, const ConstView& x, const IndexView& tokens, Stream stream) {
  const Checks check("gather_rows", x.device);
  check_matrix(check, "x", x, "[tokens, width]");
  check_rank(check, "tokens", tokens.shape, 1, "[rows]");
  check.output("out", out, {tokens.shape[0], x.shape[1]});
  check.dtype("out", out, x.dtype);
  check.apart(out, "x", x);
  const GatherProblem p = gather_problem(out, x, check.indices("tokens", tokens, tokens.shape));
  if (out.count() > 0) backend_for(check.device()).expert_step(p, stream);
}

void combine(const View& out, const ConstView& rows, const IndexView& places,
             const IndexView& offsets, Stream stream, const CombineOptions& options) {
  const Checks check("combine", rows.device);
  const ChosenRows chosen = checked_rows(check, rows, places, offsets, options.weights);
  check.output("out", out, {chosen.tokens, chosen.width});
  check.dtype("out", out, rows.dtype);
  check.apart(out, "rows", rows);
  const std::int64_t shards = options.shards;
  if (shards < 1 || shards > kMaxExpertShards || chosen.groups.count % shards != 0) {
    fail(check.op(), "shards={}; expected a divisor of the {} experts, of at most {}", shards,
         chosen.groups.count, kMaxExpertShards);
  }
  const CombineProblem p{chosen, matrix_of(out), static_cast<int>(shards)};
  if (out.count() > 0) backend_for(check.device()).expert_step(p, stream);
}

void combine_backward(const CombineGradients& out, const ConstView& gradient, const ConstView& rows,
                      const IndexView& places, const IndexView& offsets, const ConstView& weights,
                      Stream stream) {
  const Checks check("combine_backward", rows.device);
  const ChosenRows chosen = checked_rows(check, rows, places, offsets, weights);
  check.input("gradient", gradient);
  check.shape("gradient", gradient, {chosen.tokens, chosen.width});
  check.dtype("gradient", gradient, rows.dtype);
  check.output("of_rows", out.of_rows, rows.shape);
  check.dtype("of_rows", out.of_rows, rows.dtype);
  check.output("of_weights", out.of_weights, places.shape);
  check.dtype("of_weights", out.of_weights, DType::kFloat32);
  for (const View& result : {out.of_rows, out.of_weights}) {
    check.apart(result, "gradient", gradient);
    check.apart(result, "rows", rows);
    check.apart(result, "weights", weights);
  }
  clear_other_rows(out.of_rows, chosen.groups, stream);
  const CombineGradientProblem p{chosen, matrix_of(gradient), matrix_of(out.of_rows),
                                 matrix_of(out.of_weights)};
  if (chosen.tokens > 0) backend_for(check.device()).expert_step(p, stream);
}

}  // namespace samebits
