#include "ops/backends.h"
#include "ops/problems.h"
#include "samebits/activation.h"
#include "samebits/softmax.h"

namespace samebits {
namespace {

void run(Device device, const std::optional<RowProblem>& problem, Stream stream) {
  if (problem) backend_for(device).rows(*problem, stream);
}

}  // namespace

void activate(Activation activation, const View& out, const ConstView& x, Stream stream) {
  run(x.device, activation_problem(x.device, activation, out, x), stream);
}

void activate(Activation activation, const QuantizedView& out, const ConstView& x, Stream stream) {
  run(x.device, activation_problem(x.device, activation, out, x), stream);
}

void activate(Activation activation, const View& out, const ConstView& x, const ConstView& up,
              Stream stream) {
  run(x.device, activation_problem(x.device, activation, out, x, up), stream);
}

void relu2(const View& out, const ConstView& x, Stream stream) {
  activate(Activation::kRelu2, out, x, stream);
}

void relu2(const QuantizedView& out, const ConstView& x, Stream stream) {
  activate(Activation::kRelu2, out, x, stream);
}

void silu_mul(const View& out, const ConstView& x, Stream stream) {
  activate(Activation::kSiluMul, out, x, stream);
}

void silu_mul(const QuantizedView& out, const ConstView& x, Stream stream) {
  activate(Activation::kSiluMul, out, x, stream);
}

void silu_mul(const View& out, const ConstView& x, const ConstView& up, Stream stream) {
  activate(Activation::kSiluMul, out, x, up, stream);
}

void softcap(const View& out, const ConstView& x, double cap, Stream stream) {
  run(x.device, softcap_problem(x.device, out, x, cap), stream);
}

void add(const View& out, const ConstView& x, const ConstView& residual, Stream stream) {
  run(x.device, add_problem(x.device, out, x, residual), stream);
}

void rms_norm(const View& out, const ConstView& x, Stream stream, const NormOptions& options) {
  run(x.device, rms_norm_problem(x.device, out, x, options), stream);
}

void rms_norm(const QuantizedView& out, const ConstView& x, Stream stream,
              const NormOptions& options) {
  run(x.device, rms_norm_problem(x.device, out, x, options), stream);
}

void add_rms_norm(const View& out, const View& total, const ConstView& x, const ConstView& residual,
                  Stream stream, const NormOptions& options) {
  run(x.device, add_rms_norm_problem(x.device, out, total, x, residual, options), stream);
}

void add_rms_norm(const QuantizedView& out, const View& total, const ConstView& x,
                  const ConstView& residual, Stream stream, const NormOptions& options) {
  run(x.device, add_rms_norm_problem(x.device, out, total, x, residual, options), stream);
}

void layer_norm(const View& out, const ConstView& x, Stream stream,
                const LayerNormOptions& options) {
  run(x.device, layer_norm_problem(x.device, out, x, options), stream);
}

void layer_norm(const QuantizedView& out, const ConstView& x, Stream stream,
                const LayerNormOptions& options) {
  run(x.device, layer_norm_problem(x.device, out, x, options), stream);
}

void add_layer_norm(const View& out, const View& total, const ConstView& x,
                    const ConstView& residual, Stream stream, const LayerNormOptions& options) {
  run(x.device, add_layer_norm_problem(x.device, out, total, x, residual, options), stream);
}

void add_layer_norm(const QuantizedView& out, const View& total, const ConstView& x,
                    const ConstView& residual, Stream stream, const LayerNormOptions& options) {
  run(x.device, add_layer_norm_problem(x.device, out, total, x, residual, options), stream);
}

void softmax(const View& out, const ConstView& x, Stream stream) {
  run(x.device, softmax_problem(x.device, out, x), stream);
}

void log_softmax(const View& out, const ConstView& x, Stream stream) {
  run(x.device, log_softmax_problem(x.device, out, x), stream);
}

void sum(const View& out, const ConstView& x, Stream stream) {
  run(x.device, sum_problem(x.device, out, x), stream);
}

void mean(const View& out, const ConstView& x, Stream stream, const MeanOptions& options) {
  run(x.device, mean_problem(x.device, out, x, options), stream);
}

void quantize(const QuantizedView& out, const ConstView& x, Stream stream) {
  run(x.device, quantize_problem(x.device, out, x), stream);
}

void dequantize(const View& out, const ConstQuantizedView& x, Stream stream) {
  run(x.data.device, dequantize_problem(x.data.device, out, x), stream);
}

}  // namespace samebits
