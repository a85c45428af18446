#include "cli/layer.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include <bit>
#include <cmath>
#include <vector>

#include "samebits/scalar.h"

namespace samebits::cli {
namespace {

// SplitMix64's output number `index`, counted from 0, for a state that starts as `seed`.
std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t z = seed + (index + 1) * 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27) * 0x94D049BB133111EBU;
  return z ^ z >> 31;
}

// offset + 2^exponent * b, where b is bell-shaped on (-4, 4). All of it is exact in fp32, so it is
// the same on every machine, as the standard library's distributions are not.
Tensor seeded(const Dims& shape, DType dtype, std::uint64_t seed, int exponent, float offset) {
  Tensor tensor(shape, dtype);
  const View flat{tensor.view().data, dtype, Device::cpu(), {element_count(shape)}};
  const float unit = std::ldexp(1.0F, exponent - 15);
  std::vector<float> values(1 << 14);
  for (std::int64_t first = 0; first < flat.shape[0]; first += std::ssize(values)) {
    const std::int64_t count = std::min(std::ssize(values), flat.shape[0] - first);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::uint64_t bits = split_mix(seed, first + i);
      int sum = -2 * 0xFFFF;
      for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int>(bits >> shift & 0xFFFF);
      values[i] = offset + unit * static_cast<float>(sum);
    }
    scalar::convert(flat.narrow(0, first, count),
                    {values.data(), DType::kFloat32, Device::cpu(), {count}});
  }
  return tensor;
}

Tensor rounded(const ConstView& stored, DType dtype) {
  Tensor tensor(stored.shape, dtype);
  scalar::convert(tensor, stored);
  return tensor;
}

}  // namespace

Inputs make_inputs(const Layer& layer, const std::optional<ConstView>& stored) {
  // About 1 / sqrt(K), so that the product is of the order of 1.
  const int weight_exponent = -static_cast<int>(std::bit_width<std::uint64_t>(layer.k) / 2);
  return {seeded({layer.m, layer.k}, layer.dtype, split_mix(layer.seed, 0), 0, 0.0F),
          stored ? rounded(*stored, layer.dtype)
                 : seeded({layer.n, layer.k}, layer.dtype, split_mix(layer.seed, 1),
                          weight_exponent, 0.0F),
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

std::string Output::digest() const {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const ConstView& part : {data.view(), scale.view()}) {
    if (part.count() > 0) XXH3_128bits_update(&state, part.data, part.bytes());
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace samebits::cli
