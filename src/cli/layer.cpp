#include "cli/layer.h"

#include <bit>

#include "cli/digest.h"
#include "cli/seeded.h"
#include "samebits/scalar.h"

namespace samebits::cli {
namespace {

Tensor rounded(const ConstView& stored, DType dtype) {
  Tensor tensor(stored.shape, dtype);
  scalar::convert(tensor, stored);
  return tensor;
}

}  // namespace

Inputs make_inputs(const Layer& layer, const std::optional<ConstView>& stored) {
  // About 1 / sqrt(K), so that the product is of the order of 1.
  const int weight_exponent = -static_cast<int>(std::bit_width<std::uint64_t>(layer.k) / 2);
  return {seeded({layer.m, layer.k}, layer.dtype, split_mix(layer.seed, 0), 0),
          stored
              ? rounded(*stored, layer.dtype)
              : seeded({layer.n, layer.k}, layer.dtype, split_mix(layer.seed, 1), weight_exponent),
          seeded({layer.n}, layer.dtype, split_mix(layer.seed, 2), -3, 1.0F)};
}

Inputs Inputs::on(Device device) const {
  return {Tensor::copy_of(x, device), Tensor::copy_of(weight, device),
          Tensor::copy_of(norm_weight, device)};
}

Output::Output(const Layer& layer, std::int64_t rows, Device device)
    : data({rows, layer.n}, layer.out_dtype(), device),
      scale({rows, layer.fp8_out ? 1 : 0}, DType::kFloat32, device) {}

void Output::copy_rows(std::int64_t to, const Output& other, std::int64_t from, std::int64_t rows,
                       Stream stream) {
  copy(data.view().narrow(0, to, rows), other.data.view().narrow(0, from, rows), stream);
  copy(scale.view().narrow(0, to, rows), other.scale.view().narrow(0, from, rows), stream);
}

std::string Output::digest() const { return digest_of({data, scale}); }

}  // namespace samebits::cli
