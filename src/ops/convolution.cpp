#include <vector>

#include "ops/backends.h"
#include "ops/expert_checks.h"
#include "ops/sequence_checks.h"
#include "ops/workspace.h"
#include "samebits/reduce.h"

namespace samebits {
namespace {

void check_operands(const Checks& check, const ConstView& x, const ConstView& weight) {
  check_matrix(check, "x", x, "[tokens, channels]");
  check_matrix(check, "weight", weight, "[channels, width]");
  check.dtype("weight", weight, x.dtype);
  if (weight.shape[0] != x.shape[1] || weight.shape[1] < 2 ||
      weight.shape[1] > kWidestConvolution) {
    fail(check.op(), "weight has shape {}; expected [{}, width], with a width from 2 to {}",
         to_string(weight.shape), x.shape[1], kWidestConvolution);
  }
  if (x.shape[1] > kMostExpertRows) fail(check.op(), "x has {} channels, too many", x.shape[1]);
}

Dims state_shape(const Convolution& p) { return {p.sequences.states, p.width - 1, p.channels}; }

Convolution checked(const Checks& check, const ConstView& x, const ConstView& weight,
                    const Sequences& sequences, const std::optional<ConstView>& state) {
  check_operands(check, x, weight);
  Convolution p;
  p.x = input_vectors(check, "x", x, x.shape, x.dtype);
  p.sequences = checked_sequences(check, sequences, x.shape[0], state);
  p.weight = matrix_of(weight);
  p.channels = static_cast<int>(x.shape[1]);
  p.width = static_cast<int>(weight.shape[1]);
  // Longer tiles read the weights less often, as long as there are enough to fill a GPU.
  p.tile = static_cast<int>(std::clamp<std::int64_t>(x.count() >> 20, 1, 32));
  if (state) p.state = input_vectors(check, "state", *state, state_shape(p), x.dtype);
  return p;
}

struct Scratch {
  View of_sums;
  View terms;

  Scratch(Workspace& memory, const ConstView& x, const ConstView& weight)
      : of_sums(memory.take(x.shape, x.dtype)),
        terms(memory.take({ceil_div(x.shape[0], ConvolutionWeightGradients::kTile), weight.shape[0],
                           weight.shape[1]},
                          DType::kFloat32)) {}
};

}  // namespace

void short_convolution(const View& out, const ConstView& x, const ConstView& weight, Stream stream,
                       const ConvolutionOptions& options) {
  const Checks check("short_convolution", x.device);
  ConvolutionStep step{checked(check, x, weight, options.sequences, options.state)};
  step.out = output_vectors(check, "out", out, x.shape, x.dtype);
  check.apart(out, "x", x);
  check.apart(out, "weight", weight);
  if (const auto& state = options.state) {
    check.output("state", *state, state->shape);
    check.apart(*state, "x", x);
    check.apart(*state, "out", out);
  }
  if (x.count() > 0) backend_for(x.device).linear_attention_step(step, stream);
}

std::int64_t short_convolution_backward_workspace_bytes(const ConstView& x,
                                                        const ConstView& weight) {
  check_operands(Checks("short_convolution_backward", x.device), x, weight);
  Workspace counter(x.device);
  const Scratch scratch(counter, x, weight);
  return counter.used();
}

void short_convolution_backward(const ConvolutionGradients& out, const ConstView& gradient,
                                const ConstView& x, const ConstView& weight, Stream stream,
                                const ConvolutionGradientOptions& options) {
  const Checks check("short_convolution_backward", x.device);
  refuse_pool(check, options.sequences);
  const Convolution forward = checked(check, x, weight, options.sequences, options.state);
  ConvolutionWeightGradients first{forward};
  ConvolutionInputGradients second{forward};
  first.tile = ConvolutionWeightGradients::kTile;
  first.gradient = input_vectors(check, "gradient", gradient, x.shape, x.dtype);
  second.of_x = output_vectors(check, "of_x", out.of_x, x.shape, x.dtype);
  check.output("of_weight", out.of_weight, weight.shape);
  check.floating("of_weight", out.of_weight);
  std::vector<ConstView> tensors = {out.of_x, out.of_weight, gradient, x, weight};
  const Dims states = state_shape(forward);
  if (const auto& given = options.of_final_state) {
    second.of_final = input_vectors(check, "of_final_state", *given, states, x.dtype);
    tensors.push_back(*given);
  }
  if (out.of_state) {
    second.of_state = output_vectors(check, "of_state", *out.of_state, states, x.dtype);
    for (const ConstView& other : tensors) check.apart(*out.of_state, "another tensor", other);
    tensors.push_back(*out.of_state);
  }
  if (out.of_sums) {
    output_vectors(check, "of_sums", *out.of_sums, x.shape, x.dtype);
    for (const ConstView& other : tensors) check.apart(*out.of_sums, "another tensor", other);
    tensors.push_back(*out.of_sums);
  }
  Workspace memory = Workspace::checked(
      check, options.workspace, short_convolution_backward_workspace_bytes(x, weight), tensors);
  const Scratch scratch(memory, x, weight);
  first.of_sums = second.of_sums = vectors_of(out.of_sums.value_or(scratch.of_sums));
  first.terms = static_cast<float*>(scratch.terms.data);
  if (forward.sequences.count() > 0) {
    backend_for(x.device).linear_attention_step(first, stream);
    backend_for(x.device).linear_attention_step(second, stream);
  }
  sum(out.of_weight, scratch.terms.transpose(0, 1).transpose(1, 2), stream);
}

}  // namespace samebits
