#include <cmath>
#include <vector>

#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/expert_checks.h"
#include "ops/sequence_checks.h"
#include "ops/workspace.h"

namespace samebits {
namespace {

constexpr DType kFp32 = DType::kFloat32;

void check_sizes(const Checks& check, const DeltaRuleInputs& in) {
  check.input("q", in.q);
  check.input("v", in.v);
  const Dims& q = in.q.shape;
  const Dims& v = in.v.shape;
  if (q.size() != 3 || v.size() != 3 || q[0] != v[0] || q[1] < 1 || v[1] < 1 || v[1] % q[1] != 0) {
    fail(check.op(),
         "q has shape {} and v has shape {}; expected [tokens, key heads, K] and "
         "[tokens, heads, V], with a whole number of heads for each key head",
         to_string(q), to_string(v));
  }
  if (q[2] > kLargestDeltaHead || v[2] > kLargestDeltaHead) {
    fail(check.op(), "the head sizes are {} and {}; expected at most {}", q[2], v[2],
         kLargestDeltaHead);
  }
  constexpr std::int64_t kMostHeads = 1 << 16;
  if (v[1] > kMostHeads || v[0] * v[1] > kMostExpertRows) {
    fail(check.op(), "there are {} tokens of {} heads; expected at most {} heads, and {} in all",
         v[0], v[1], kMostHeads, kMostExpertRows);
  }
}

Dims gate_shape(const DeltaRuleInputs& in) { return {in.v.shape[0], in.v.shape[1]}; }

DeltaTokens checked(const Checks& check, const DeltaRuleInputs& in,
                    const DeltaRuleOptions& options) {
  check_sizes(check, in);
  DeltaTokens p;
  p.q = input_vectors(check, "q", in.q, in.q.shape, in.q.dtype);
  p.k = input_vectors(check, "k", in.k, in.q.shape, in.q.dtype);
  p.v = input_vectors(check, "v", in.v, in.v.shape, in.q.dtype);
  p.heads = static_cast<int>(in.v.shape[1]);
  p.q.run = p.k.run = p.heads / static_cast<int>(in.q.shape[1]);
  p.key_size = static_cast<int>(in.q.shape[2]);
  p.value_size = static_cast<int>(in.v.shape[2]);
  const auto numbers = [&](std::string_view name, const ConstView& view, const Dims& shape) {
    check.input(name, view);
    check.shape(name, view, shape);
    check.floating(name, view);
    return Matrix<const void>{view.data, view.dtype, view.strides[0], view.strides[-1]};
  };
  p.decay = numbers("decay", in.decay, gate_shape(in));
  p.beta = numbers("beta", in.beta, gate_shape(in));
  if (const auto& gates = options.gates) {
    p.a_log = numbers("a_log", gates->a_log, {p.heads});
    p.dt_bias = numbers("dt_bias", gates->dt_bias, {p.heads});
  }
  const FloatEnvironment environment;
  p.scale = to_fp32(options.scale.value_or(1 / std::sqrt(static_cast<double>(p.key_size))));
  if (!std::isfinite(p.scale)) fail(check.op(), "scale={}; it must be finite in fp32", p.scale);
  p.normalizes = options.normalize;
  std::optional<ConstView> state = options.initial_state;
  if (options.final_state) state = *options.final_state;
  p.sequences = checked_sequences(check, options.sequences, in.q.shape[0], state);
  return p;
}

States states_of(const ConstView& view) {
  const Dims& strides = view.strides;
  return {static_cast<float*>(const_cast<void*>(view.data)), strides[0], strides[1], strides[2],
          strides[3]};
}

// The checks of one call, which keep a list of its tensors.
class Call {
 public:
  Call(std::string_view op, const DeltaRuleInputs& in, const DeltaRuleOptions& options)
      : check(op, in.q.device),
        tokens(checked(check, in, options)),
        tensors_{in.q, in.k, in.v, in.decay, in.beta} {}

  Vectors input(std::string_view name, const ConstView& view, const ConstView& like) {
    tensors_.push_back(view);
    return input_vectors(check, name, view, like.shape, like.dtype);
  }

  Vectors output(std::string_view name, const View& view, const ConstView& like) {
    const Vectors vectors = output_vectors(check, name, view, like.shape, like.dtype);
    add_output(view);
    return vectors;
  }

  Matrix<void> gate_output(std::string_view name, const std::optional<View>& view) {
    if (!view) return {};
    check.output(name, *view, {tokens.sequences.tokens(), tokens.heads});
    check.dtype(name, *view, kFp32);
    add_output(*view);
    return matrix_of(*view);
  }

  // With `any_order` it may be contiguous along K.
  template <class Void>
  States states(std::string_view name, const std::optional<BasicView<Void>>& view, bool any_order) {
    if (!view) return {};
    const Dims shape{tokens.sequences.states, tokens.heads, tokens.key_size, tokens.value_size};
    std::is_const_v<Void> ? check.input(name, *view) : check.output(name, *view, shape);
    check.shape(name, *view, shape);
    check.dtype(name, *view, kFp32);
    check_vectors(check, name, *view, any_order && view->strides[2] == 1 ? -2 : -1);
    tensors_.push_back(*view);
    return states_of(*view);
  }

  Workspace workspace(std::span<std::byte> memory, std::int64_t bytes) const {
    return Workspace::checked(check, memory, bytes, tensors_);
  }

  void run(const LinearAttentionStep& step, Stream stream) const {
    if (tokens.sequences.count() == 0) return;
    backend_for(check.device()).linear_attention_step(step, stream);
  }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes): they are constant
  const Checks check;
  const DeltaTokens tokens;
  // NOLINTEND(*-non-private-member-variables-in-classes)

 private:
  void add_output(const ConstView& view) {
    for (const ConstView& other : tensors_) check.apart(view, "another tensor", other);
    tensors_.push_back(view);
  }

  std::vector<ConstView> tensors_;
};

arith::DeltaFactors* take_factors(Workspace& memory, const DeltaRuleInputs& in) {
  const Dims shape{in.v.shape[0], in.v.shape[1], sizeof(arith::DeltaFactors) / sizeof(float)};
  return static_cast<arith::DeltaFactors*>(memory.take(shape, kFp32).data);
}

// What the steps of the backward pass hand to one another.
struct Scratch {
  arith::DeltaFactors* factors;
  float* increments;
  Vectors corrections;
  Vectors of_corrections;
  Vectors erased;
  Vectors read;
  Vectors written;
  States anchors;
  States of_anchors;

  Scratch(Workspace& memory, const DeltaRuleInputs& in)
      : factors(take_factors(memory, in)),
        increments(static_cast<float*>(memory.take(gate_shape(in), kFp32).data)) {
    const Dims& v = in.v.shape;
    const std::int64_t key_size = in.k.shape[2];
    for (Vectors* of : {&corrections, &of_corrections}) *of = vectors_of(memory.take(v, kFp32));
    for (Vectors* of : {&erased, &read, &written}) {
      *of = vectors_of(memory.take({v[0], v[1], key_size}, kFp32));
    }
    for (States* of : {&anchors, &of_anchors}) {
      *of = states_of(memory.take({v[0] / kAnchorTokens, v[1], key_size, v[2]}, kFp32));
    }
  }
};

template <class Kind>
ScanProblem<Kind> scan_of(const FactorStep& p, const ScanOperands<Kind>& operands) {
  const bool is_transposed = std::is_base_of_v<arith::TransposedScan, Kind>;
  return {operands,
          p.sequences,
          p.heads,
          is_transposed ? p.value_size : p.key_size,
          is_transposed ? p.key_size : p.value_size,
          p.factors};
}

}  // namespace

std::int64_t gated_delta_rule_workspace_bytes(const DeltaRuleInputs& inputs) {
  check_sizes(Checks("gated_delta_rule", inputs.q.device), inputs);
  Workspace counter(inputs.q.device);
  take_factors(counter, inputs);
  return counter.used();
}

void gated_delta_rule(const View& out, const DeltaRuleInputs& inputs, Stream stream,
                      const DeltaRuleOptions& options) {
  Call call("gated_delta_rule", inputs, options);
  const DeltaTokens& p = call.tokens;
  const States initial = call.states("the initial state", options.initial_state, true);
  const States final = call.states("the final state", options.final_state, true);
  if (options.initial_state && options.final_state) {
    call.check.same_or_apart(*options.final_state, "the initial state", *options.initial_state);
  }
  const Vectors result = call.output("out", out, inputs.v);
  Workspace memory = call.workspace(options.workspace, gated_delta_rule_workspace_bytes(inputs));
  const FactorStep factors{p, take_factors(memory, inputs), result};
  call.run(factors, stream);
  call.run(scan_of<arith::ForwardScan>(factors, {{p.k, p.q}, {p.v}, {result}, initial, final}),
           stream);
}

std::int64_t gated_delta_rule_backward_workspace_bytes(const DeltaRuleInputs& inputs) {
  check_sizes(Checks("gated_delta_rule_backward", inputs.q.device), inputs);
  Workspace counter(inputs.q.device);
  const Scratch scratch(counter, inputs);
  return counter.used();
}

void gated_delta_rule_backward(const DeltaRuleGradients& out, const ConstView& gradient,
                               const std::optional<ConstView>& of_final_state,
                               const DeltaRuleInputs& inputs, Stream stream,
                               const DeltaRuleOptions& options) {
  Call call("gated_delta_rule_backward", inputs, options);
  const DeltaTokens& p = call.tokens;
  refuse_pool(call.check, options.sequences);
  if (options.final_state ||
      options.initial_state.has_value() != out.of_initial_state.has_value() ||
      options.gates.has_value() != out.of_a_log.has_value()) {
    fail(call.check.op(),
         "expected no final_state, of_initial_state just if there is an initial_state, and "
         "of_a_log just if there are gates");
  }
  const Vectors of_out = call.input("gradient", gradient, inputs.v);
  const States initial = call.states("the initial state", options.initial_state, false);
  const States of_final = call.states("of_final_state", of_final_state, true);
  const States of_initial = call.states("of_initial_state", out.of_initial_state, false);
  Vectors of_q = call.output("of_q", out.of_q, inputs.q);
  Vectors of_k = call.output("of_k", out.of_k, inputs.k);
  of_q.run = of_k.run = p.k.run;
  const Vectors of_v = call.output("of_v", out.of_v, inputs.v);
  const Matrix<void> of_decay = call.gate_output("of_decay", out.of_decay);
  const Matrix<void> of_beta = call.gate_output("of_beta", out.of_beta);
  const Matrix<void> of_a_log = call.gate_output("of_a_log", out.of_a_log);
  if (out.of_initial_state) {
    for (const auto& other : {options.initial_state, of_final_state}) {
      if (other) call.check.apart(*out.of_initial_state, "another state", *other);
    }
  }
  Workspace memory =
      call.workspace(options.workspace, gated_delta_rule_backward_workspace_bytes(inputs));
  const Scratch s(memory, inputs);

  const FactorStep factors{p, s.factors};
  const auto corrections = scan_of<arith::CorrectionScan>(
      factors, {{p.k}, {p.v}, {s.corrections}, initial, {}, s.anchors});
  const auto adjoint = scan_of<arith::AdjointScan>(
      factors, {{p.k, p.q}, {of_out}, {s.of_corrections}, of_final, of_initial, s.of_anchors});
  const std::array inners{s.corrections, s.of_corrections, of_out};
  const auto reads =
      scan_of<arith::ReadScan>(factors, {inners, {p.k}, {s.erased, s.read}, initial.transposed()});
  const auto writes =
      scan_of<arith::WriteScan>(factors, {inners, {p.k, p.q}, {s.written}, of_final.transposed()});
  call.run(factors, stream);
  call.run(CorrectionScans{corrections, adjoint}, stream);
  call.run(TransposedScans{reads, writes}, stream);
  call.run(TokenGradients{p, s.factors, s.of_corrections, s.erased, s.read, s.written, of_q, of_k,
                          of_v, of_beta, s.increments},
           stream);
  call.run(DecayGradients{p, initial, of_initial, s.anchors, s.of_anchors, s.increments, of_decay,
                          of_a_log},
           stream);
}

}  // namespace samebits
