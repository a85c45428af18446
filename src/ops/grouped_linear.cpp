// The products of a mixture of experts. A step that the device cannot fuse with the product goes
// through the workspace.
#include <vector>

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/expert_checks.h"
#include "ops/problems.h"
#include "ops/product.h"

namespace samebits {
namespace {

void check_types(const Checks& check, const Operand& x, const Operand& weight) {
  const auto check_scheme = [&](const std::string& name, const Operand& operand, Scheme scheme) {
    check.quantized(name + "'s ", *quantized(operand));
    if (quantized(operand)->scheme == scheme) return;
    fail(check.op(), "{} is \"{}\"; expected \"{}\"", name, to_string(quantized(operand)->scheme),
         to_string(scheme));
  };
  if (quantized(x) == nullptr) {
    check.input("x", data_of(x));
    check.floating("x", data_of(x));
  } else if (quantized(weight) == nullptr) {
    fail(check.op(), "x is quantized and weight is not");
  } else {
    check_scheme("x", x, Scheme::kGroup);
  }
  if (quantized(weight) != nullptr) return check_scheme("weight", weight, Scheme::kBlock);
  check.input("weight", data_of(weight));
  check.dtype("weight", data_of(weight), data_of(x).dtype);
}

// One call, from its checks to its last kernel.
class GroupedLinear {
 public:
  GroupedLinear(const View& out, const Operand& x, const Operand& weight, const IndexView& offsets,
                const GroupedOptions& options)
      : check_("grouped_linear", data_of(x).device),
        out_(out),
        x_(x),
        w_(weight),
        options_(options) {
    check_types(check_, x, weight);
    const Dims& of_x = data_of(x).shape;
    const Dims& of_w = data_of(weight).shape;
    if (of_x.size() != 2 || of_w.size() != 3 || of_x[1] != of_w[2]) {
      fail(check_.op(),
           "x has shape {} and weight has shape {}; expected [rows, K] and [experts, N, K]",
           to_string(of_x), to_string(of_w));
    }
    if (options.tokens) {
      check_rank(check_, "tokens", options.tokens->shape, 1, "[rows]");
      tokens_ = check_.indices("tokens", *options.tokens, options.tokens->shape);
    }
    check_.indices("offsets", offsets, {of_w[0] + 1});
    groups_ = checked_groups(check_, offsets, options.tokens ? options.tokens->shape[0] : of_x[0]);
    if (const auto& bias = options.bias) {
      check_.input("bias", *bias);
      check_.floating("bias", *bias);
      check_.shape("bias", *bias, {of_w[0], of_w[1]});
    }
    if (options.gate && (!check_.activation(*options.gate).is_gated || of_w[1] % 2 != 0)) {
      fail(check_.op(), "gate is {} and N={}; expected a gated activation, and an even N",
           check_.activation(*options.gate).name, of_w[1]);
    }
    check_.output("out", out, {groups_.rows, options.gate ? of_w[1] / 2 : of_w[1]});
    check_.floating("out", out);
    for (const ConstView& input : inputs()) check_.apart(out, "an input", input);
  }

  std::int64_t workspace_bytes() const {
    Workspace counter(check_.device());
    if (out_.count() > 0) lay_out(counter);
    return counter.used();
  }

  void run(Stream stream) const {
    if (out_.count() == 0) return;
    std::vector<ConstView> tensors = inputs();
    tensors.push_back(out_);
    Workspace memory = Workspace::checked(check_, options_.workspace, workspace_bytes(), tensors);
    const Steps steps = lay_out(memory);
    Backend& backend = backend_for(check_.device());
    if (steps.quantized_x) quantize(*steps.quantized_x, data_of(x_), stream);
    for (const GatherProblem& gather : steps.gathers) backend.expert_step(gather, stream);
    backend.grouped_gemm(steps.product, stream);
    if (steps.ungated) activate(*options_.gate, out_, *steps.ungated, stream);
    if (options_.clears) clear_other_rows(out_, groups_, stream);
  }

 private:
  struct Steps {
    std::optional<QuantizedView> quantized_x;
    std::vector<GatherProblem> gathers;
    GroupedProblem product;
    std::optional<View> ungated;
  };

  std::vector<ConstView> inputs() const {
    std::vector<ConstView> tensors = tensors_of(out_, x_, w_, {.bias = options_.bias});
    tensors.erase(tensors.begin());
    return tensors;
  }

  Steps lay_out(Workspace& workspace) const {
    Steps steps;
    Operand x = x_;
    if (quantized(w_) != nullptr && quantized(x) == nullptr) {
      x = ConstQuantizedView(steps.quantized_x.emplace(take_groups(workspace, data_of(x).shape)));
    }
    const GroupedFusions fusions = backend_for(check_.device()).fusions(product(out_, x));
    const bool gathers = options_.tokens && fusions.gathers && data_of(x).shape[0] > 0 &&
                         data_of(x).shape[0] <= kMostExpertRows;
    const bool gates = options_.gate == Activation::kSiluMul && fusions.gates;
    const auto gathered = [&](const ConstView& all) -> ConstView {
      const View rows = workspace.take_aligned_rows({groups_.rows, all.shape[1]}, all.dtype);
      if (rows.count() > 0) steps.gathers.push_back(gather_problem(rows, all, tokens_));
      return rows;
    };
    if (options_.tokens && !gathers && quantized(x) != nullptr) {
      x = ConstQuantizedView{gathered(data_of(x)), gathered(quantized(x)->scale), Scheme::kGroup};
    } else if (options_.tokens && !gathers) {
      x = gathered(data_of(x));
    }
    if (options_.gate && !gates) {
      steps.ungated = workspace.take_aligned_rows({groups_.rows, 2 * out_.shape[1]}, out_.dtype);
    }
    steps.product = product(steps.ungated.value_or(out_), x);
    steps.product.gates = gates;
    if (gathers) {
      steps.product.tokens = tokens_;
      steps.product.token_count = static_cast<int>(data_of(x).shape[0]);
    }
    return steps;
  }

  GroupedProblem product(const View& out, const Operand& x) const {
    const ConstView& w = data_of(w_);
    GroupedProblem p;
    p.groups = groups_;
    p.whole.m = groups_.rows;
    p.whole.n = w.shape[1];
    p.whole.k = w.shape[2];
    p.whole.x = matrix_of(data_of(x));
    p.whole.w = matrix_of(w);
    p.whole.out = matrix_of(out);
    p.w_stride = w.strides[0];
    if (const auto& bias = options_.bias) {
      p.whole.addend = {bias->data, bias->dtype, 0, bias->strides[1]};
      p.addend_stride = bias->strides[0];
    }
    if (quantized(w_) != nullptr) {
      p.whole.format = Format::kFp8;
      p.whole.scales_each_chain = true;
      p.whole.x_scales = scales_of(*quantized(x));
      p.whole.w_scales = scales_of(*quantized(w_));
      p.w_scale_stride = quantized(w_)->scale.strides[0];
    }
    return p;
  }

  Checks check_;
  const View& out_;
  const Operand& x_;
  const Operand& w_;
  const GroupedOptions& options_;
  Indices tokens_;
  Groups groups_;
};

}  // namespace

void grouped_linear(const View& out, const Operand& x, const Operand& weight,
                    const IndexView& offsets, Stream stream, const GroupedOptions& options) {
  GroupedLinear(out, x, weight, offsets, options).run(stream);
}

std::int64_t grouped_linear_workspace_bytes(const View& out, const Operand& x,
                                            const Operand& weight, const IndexView& offsets,
                                            const GroupedOptions& options) {
  return GroupedLinear(out, x, weight, offsets, options).workspace_bytes();
}

GroupedProblem weight_gradient_problem(const ConstView& gradient, const ConstView& x,
                                       const Groups& groups) {
  GroupedProblem p;
  p.groups = groups;
  p.cuts_k = true;
  p.whole.m = gradient.shape[1];
  p.whole.n = x.shape[1];
  p.whole.k = x.shape[0];
  p.whole.x = matrix_of(gradient.transpose(0, 1));
  p.whole.w = matrix_of(x.transpose(0, 1));
  return p;
}

void grouped_weight_gradient(const View& of_weight, const ConstView& gradient, const ConstView& x,
                             const IndexView& offsets, Stream stream) {
  const Checks check("grouped_weight_gradient", x.device);
  check_matrix(check, "x", x, "[rows, K]");
  check_matrix(check, "gradient", gradient, "[rows, N]");
  check.shape("gradient", gradient, {x.shape[0], gradient.shape[1]});
  check.dtype("gradient", gradient, x.dtype);
  GroupedProblem p =
      weight_gradient_problem(gradient, x, checked_groups(check, offsets, x.shape[0]));
  check.output("of_weight", of_weight, {p.groups.count, gradient.shape[1], x.shape[1]});
  check.floating("of_weight", of_weight);
  check.apart(of_weight, "gradient", gradient);
  check.apart(of_weight, "x", x);
  p.whole.out = matrix_of(of_weight);
  p.out_stride = of_weight.strides[0];
  if (of_weight.count() > 0) backend_for(check.device()).grouped_gemm(p, stream);
}

}  // namespace samebits
