#include "ops/chain_probe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <random>

#include "arith/formats.h"
#include "core/dispatch.h"
#include "samebits/matmul.h"
#include "samebits/scalar.h"
#include "samebits/tensor.h"

namespace samebits {
namespace {

constexpr std::int64_t kRows = 64;
constexpr std::int64_t kDepth = 64;

// Each row spreads its exponents over another range, and every eighth reaches the subnormals.
Tensor hard_operand(DType dtype, unsigned seed) {
  Tensor operand({kRows, kDepth}, dtype);
  std::mt19937 random(seed);
  with_half(dtype, [&]<class T>(T) {
    auto* values = static_cast<T*>(operand.view().data);
    for (std::int64_t i = 0; i < kRows * kDepth; ++i) {
      const auto row = static_cast<unsigned>(i / kDepth);
      const int least = row % 8 == 7 ? T::kMinExponent - 3 : -6;
      const int exponent = least + static_cast<int>(random() % (1 + row % 15));
      const auto mantissa = static_cast<float>(static_cast<std::int16_t>(random())) / 0x1p14F;
      values[i] = arith::narrow<T>(std::ldexp(mantissa, exponent));
    }
  });
  return operand;
}

}  // namespace

bool has_the_cpus_chain(const ProbedProduct& product) {
  return std::ranges::all_of(std::array{DType::kBFloat16, DType::kFloat16}, [&](DType dtype) {
    const Tensor x = hard_operand(dtype, 1);
    const Tensor weight = hard_operand(dtype, 2);
    Tensor got({kRows, kRows}, DType::kFloat32);
    Tensor wanted({kRows, kRows}, DType::kFloat32);
    product(got, x, weight);
    scalar::linear(wanted, x, weight);
    return std::ranges::equal(got.bytes(), wanted.bytes());
  });
}

bool has_the_cpus_chain(Device device) {
  static std::mutex mutex;
  static std::map<int, bool> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(device.index); found != known.end()) return found->second;
  return known[device.index] =
             has_the_cpus_chain([&](const View& out, const ConstView& x, const ConstView& weight) {
               const Tensor own_x = Tensor::copy_of(x, device);
               const Tensor own_weight = Tensor::copy_of(weight, device);
               Tensor result(out.shape, out.dtype, device);
               linear(result, own_x, own_weight, {});
               copy(out, result, {});
             });
}

}  // namespace samebits
