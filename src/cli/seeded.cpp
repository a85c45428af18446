#include "cli/seeded.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "samebits/scalar.h"

namespace samebits::cli {

std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t z = seed + (index + 1) * 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27) * 0x94D049BB133111EBU;
  return z ^ z >> 31;
}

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

}  // namespace samebits::cli
