#include "samebits/linear_attention.h"

#include <deque>
#include <tuple>

#include "tensors.h"

namespace samebits::binding {
namespace {

class SequenceCall : public Call {
 public:
  using Call::Call;

  // Of a copy, unless the vectors along the last dimension are contiguous and aligned.
  ConstView vectors(std::string_view name, const TorchTensor& tensor) {
    const ConstView given = view(name, tensor);
    bool fits = reinterpret_cast<std::uintptr_t>(given.data) % 16 == 0;
    for (int dim = 0; dim < given.rank(); ++dim) {
      const std::int64_t stride = given.strides[dim];
      const bool is_last = dim + 1 == given.rank();
      fits &= is_last ? stride == 1 : stride * size_of(given.dtype) % 16 == 0;
    }
    return fits ? given : copy(name, tensor).view;
  }

  std::optional<ConstView> vectors(std::string_view name, const OptionalTensor& tensor) {
    return tensor ? std::optional(vectors(name, *tensor)) : std::nullopt;
  }

  const Result& copy(std::string_view name, const TorchTensor& tensor) {
    const ConstView given = view(name, tensor);
    Result& result = copies_.emplace_back(allocate(given.shape, given.dtype));
    torch::stable::copy_(result.tensor, tensor);
    return result;
  }

  // An operator returns an empty tensor for one that is not wanted.
  Result allocate_if(bool is_wanted, const Dims& shape, DType dtype) const {
    return allocate(is_wanted ? shape : Dims{0}, dtype);
  }

  Sequences sequences(const OptionalTensor& offsets, std::int64_t count,
                      const OptionalTensor& slots = {}, const OptionalTensor& past = {}) const {
    return {count, indices("cu_seqlens", offsets), indices("slots", slots), indices("past", past)};
  }

 private:
  std::deque<Result> copies_;
};

std::optional<View> wanted(bool is_wanted, const Call::Result& result) {
  return is_wanted ? std::optional(result.view) : std::nullopt;
}

TorchTensor convolve(SequenceCall& call, const TorchTensor& x, const TorchTensor& weight,
                     const ConvolutionOptions& options) {
  const ConstView rows = call.vectors("x", x);
  const auto out = call.allocate(rows.shape, rows.dtype);
  short_convolution(out.view, rows, call.view("weight", weight), call.stream(), options);
  return out.tensor;
}

std::tuple<TorchTensor, TorchTensor> convolution_op(const TorchTensor& x, const TorchTensor& weight,
                                                    const OptionalTensor& state,
                                                    const OptionalTensor& offsets,
                                                    std::int64_t count) {
  SequenceCall call("short_convolution", x);
  const auto final =
      state ? call.copy("state", *state) : call.allocate({0}, call.view("x", x).dtype);
  const ConvolutionOptions options{call.sequences(offsets, count),
                                   wanted(state.has_value(), final)};
  return {convolve(call, x, weight, options), final.tensor};
}

TorchTensor pooled_convolution_op(const TorchTensor& x, const TorchTensor& weight,
                                  const TorchTensor& pool, const OptionalTensor& offsets,
                                  const TorchTensor& slots, const OptionalTensor& past,
                                  std::int64_t count) {
  SequenceCall call("short_convolution", x);
  return convolve(call, x, weight,
                  {call.sequences(offsets, count, slots, past), call.output("state", pool)});
}

// The last result is the gradient before the activation.
std::tuple<TorchTensor, TorchTensor, TorchTensor, TorchTensor> convolution_gradient_op(
    const TorchTensor& gradient, const OptionalTensor& of_final, const TorchTensor& x,
    const TorchTensor& weight, const OptionalTensor& state, const OptionalTensor& offsets,
    std::int64_t count, bool wants_sums) {
  SequenceCall call("short_convolution_backward", x);
  const ConstView rows = call.vectors("x", x);
  const ConstView taps = call.view("weight", weight);
  const ConvolutionGradientOptions options{
      call.sequences(offsets, count), call.vectors("state", state),
      call.vectors("of_final_state", of_final),
      call.workspace(short_convolution_backward_workspace_bytes(rows, taps))};
  const auto of_x = call.allocate(rows.shape, rows.dtype);
  const auto of_weight = call.allocate(taps.shape, taps.dtype);
  const auto of_state = call.allocate(options.state ? options.state->shape : Dims{0}, rows.dtype);
  const auto of_sums = call.allocate_if(wants_sums, rows.shape, rows.dtype);
  short_convolution_backward(
      {of_x.view, of_weight.view, wanted(state.has_value(), of_state), wanted(wants_sums, of_sums)},
      call.vectors("gradient", gradient), rows, taps, call.stream(), options);
  return {of_x.tensor, of_weight.tensor, of_state.tensor, of_sums.tensor};
}

struct DeltaCall : SequenceCall {
  DeltaRuleInputs inputs;
  DeltaRuleOptions options;

  DeltaCall(std::string_view op, const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
            const TorchTensor& decay, const TorchTensor& beta, const OptionalTensor& a_log,
            const OptionalTensor& dt_bias, std::optional<double> scale, bool normalize)
      : SequenceCall(op, q),
        inputs{vectors("q", q), vectors("k", k), vectors("v", v), view("decay", decay),
               view("beta", beta)},
        options{.scale = scale, .normalize = normalize} {
    if (a_log && dt_bias) options.gates = {view("a_log", *a_log), view("dt_bias", *dt_bias)};
  }

  TorchTensor run() {
    const auto out = allocate(inputs.v.shape, inputs.v.dtype);
    gated_delta_rule(out.view, inputs, stream(), options);
    return out.tensor;
  }
};

std::tuple<TorchTensor, TorchTensor> delta_rule_op(
    const TorchTensor& q, const TorchTensor& k, const TorchTensor& v, const TorchTensor& decay,
    const TorchTensor& beta, const OptionalTensor& a_log, const OptionalTensor& dt_bias,
    const OptionalTensor& state, const OptionalTensor& offsets, std::int64_t count,
    std::optional<double> scale, bool normalize, bool keeps_state) {
  DeltaCall call("gated_delta_rule", q, k, v, decay, beta, a_log, dt_bias, scale, normalize);
  call.options.workspace = call.workspace(gated_delta_rule_workspace_bytes(call.inputs));
  call.options.sequences = call.sequences(offsets, count);
  call.options.initial_state = call.vectors("state", state);
  const auto final =
      call.allocate_if(keeps_state, {count, v.size(1), k.size(2), v.size(2)}, DType::kFloat32);
  call.options.final_state = wanted(keeps_state, final);
  return {call.run(), final.tensor};
}

TorchTensor pooled_delta_rule_op(const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                                 const TorchTensor& decay, const TorchTensor& beta,
                                 const OptionalTensor& a_log, const OptionalTensor& dt_bias,
                                 const TorchTensor& pool, const OptionalTensor& offsets,
                                 const TorchTensor& slots, const OptionalTensor& past,
                                 std::int64_t count, std::optional<double> scale, bool normalize) {
  DeltaCall call("gated_delta_rule", q, k, v, decay, beta, a_log, dt_bias, scale, normalize);
  call.options.workspace = call.workspace(gated_delta_rule_workspace_bytes(call.inputs));
  call.options.sequences = call.sequences(offsets, count, slots, past);
  call.options.initial_state = call.options.final_state.emplace(call.output("state", pool));
  return call.run();
}

using SevenTensors = std::tuple<TorchTensor, TorchTensor, TorchTensor, TorchTensor, TorchTensor,
                                TorchTensor, TorchTensor>;

SevenTensors delta_rule_gradient_op(const TorchTensor& gradient, const OptionalTensor& of_final,
                                    const TorchTensor& q, const TorchTensor& k,
                                    const TorchTensor& v, const TorchTensor& decay,
                                    const TorchTensor& beta, const OptionalTensor& a_log,
                                    const OptionalTensor& dt_bias, const OptionalTensor& state,
                                    const OptionalTensor& offsets, std::int64_t count,
                                    std::optional<double> scale, bool normalize) {
  DeltaCall call("gated_delta_rule_backward", q, k, v, decay, beta, a_log, dt_bias, scale,
                 normalize);
  DeltaRuleOptions& options = call.options;
  const DeltaRuleInputs& in = call.inputs;
  options.workspace = call.workspace(gated_delta_rule_backward_workspace_bytes(in));
  options.sequences = call.sequences(offsets, count);
  options.initial_state = call.vectors("state", state);
  const auto of_q = call.allocate(in.q.shape, in.q.dtype);
  const auto of_k = call.allocate(in.k.shape, in.k.dtype);
  const auto of_v = call.allocate(in.v.shape, in.v.dtype);
  const auto of_decay = call.allocate(in.decay.shape, DType::kFloat32);
  const auto of_beta = call.allocate(in.beta.shape, DType::kFloat32);
  const auto of_a_log = call.allocate_if(a_log.has_value(), in.decay.shape, DType::kFloat32);
  const auto of_state = call.allocate(
      options.initial_state ? options.initial_state->shape : Dims{0}, DType::kFloat32);
  gated_delta_rule_backward(
      {of_q.view, of_k.view, of_v.view, of_decay.view, of_beta.view,
       wanted(a_log.has_value(), of_a_log), wanted(state.has_value(), of_state)},
      call.vectors("gradient", gradient), call.vectors("of_final_state", of_final), in,
      call.stream(), options);
  return {of_q.tensor,    of_k.tensor,     of_v.tensor,    of_decay.tensor,
          of_beta.tensor, of_a_log.tensor, of_state.tensor};
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("short_convolution", boxed<convolution_op>);
  library.impl("short_convolution_in_pool", boxed<pooled_convolution_op>);
  library.impl("short_convolution_gradient", boxed<convolution_gradient_op>);
  library.impl("gated_delta_rule", boxed<delta_rule_op>);
  library.impl("gated_delta_rule_in_pool", boxed<pooled_delta_rule_op>);
  library.impl("gated_delta_rule_gradient", boxed<delta_rule_gradient_op>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(samebits, library) {
  library.def(
      "short_convolution(Tensor x, Tensor weight, Tensor? state, Tensor? offsets, SymInt count) "
      "-> (Tensor, Tensor)");
  library.def(
      "short_convolution_in_pool(Tensor x, Tensor weight, Tensor(a!) pool, Tensor? offsets, "
      "Tensor slots, Tensor? past, SymInt count) -> Tensor");
  library.def(
      "short_convolution_gradient(Tensor gradient, Tensor? of_final, Tensor x, Tensor weight, "
      "Tensor? state, Tensor? offsets, SymInt count, bool wants_sums) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? a_log, "
      "Tensor? dt_bias, Tensor? state, Tensor? offsets, SymInt count, float? scale, "
      "bool normalize, bool keeps_state) -> (Tensor, Tensor)");
  library.def(
      "gated_delta_rule_in_pool(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, "
      "Tensor? a_log, Tensor? dt_bias, Tensor(a!) pool, Tensor? offsets, Tensor slots, "
      "Tensor? past, SymInt count, float? scale, bool normalize) -> Tensor");
  library.def(
      "gated_delta_rule_gradient(Tensor gradient, Tensor? of_final, Tensor q, Tensor k, Tensor v, "
      "Tensor decay, Tensor beta, Tensor? a_log, Tensor? dt_bias, Tensor? state, Tensor? offsets, "
      "SymInt count, float? scale, bool normalize) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(samebits, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(samebits, CUDA, library) { implement(library); }

}  // namespace samebits::binding
