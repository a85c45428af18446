#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "samebits/samebits.h"

namespace samebits::test {

inline constexpr DType kFloats[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

// A test that runs on "cuda", or on the CPU with the instruction set that its parameter names.
// With no GPU it skips, or fails if SAMEBITS_REQUIRE_GPU is set.
class OnTarget : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;
  static Device device() { return GetParam() == "cuda" ? Device::cuda() : Device::cpu(); }
  static Tensor upload(const ConstView& view) { return Tensor::copy_of(view, device()); }
};

std::vector<std::string> cpu_targets();
std::vector<std::string> every_target();
std::vector<std::string> both_devices();

#define SAMEBITS_RUN_ON(suite, targets)                           \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(targets), \
                           [](const auto& test) { return test.param; })

// Calls `check` once on the CPU, and on the GPU once for every plan that can run its product.
void for_each_plan(Device device, const std::function<void()>& check);

enum class Values : std::uint8_t {
  kOrdinary,
  kWide,     // every finite exponent
  kTiny,     // near and below the least normal value, or its square root
  kSpecial,  // ordinary, with a few zeros, infinities and NaNs
};
inline constexpr Values kAllValues[] = {Values::kOrdinary, Values::kWide, Values::kTiny,
                                        Values::kSpecial};

// These make tensors on the CPU.
Tensor random_tensor(std::mt19937& random, const Dims& shape, DType dtype,
                     Values values = Values::kOrdinary);
Tensor tensor_of(const std::vector<float>& values, const Dims& shape, DType dtype);
std::vector<float> floats_of(const ConstView& view);

// Every byte is 0xFF: a NaN that samebits never computes, so what is left unwritten shows.
Tensor poisoned(const Dims& shape, DType dtype, Device device = Device::cpu());

// Integers on a device.
struct Numbers {
  Tensor words;

  Numbers(const std::vector<std::int32_t>& values, Device device)
      : words(Tensor::copy_of({values.data(), DType::kFloat32, Device::cpu(), {std::ssize(values)}},
                              device)) {}

  IndexView view() const {
    const ConstView all = words;
    return {static_cast<const std::int32_t*>(all.data), all.device, all.shape};
  }
};

// The same tensor among poison: `offset` elements into its memory, with the strides given.
struct Placed {
  Tensor memory;
  View view;
};
Placed place(const ConstView& source, const Dims& strides, std::int64_t offset, Device device);

inline constexpr Scheme kSchemes[] = {Scheme::kStatic, Scheme::kTensor, Scheme::kToken,
                                      Scheme::kGroup,  Scheme::kBlock,  Scheme::kMxfp8};

struct QuantizedTensor {
  Tensor data;
  Tensor scale;
  Scheme scheme;

  // Poisoned, but for a static scale, which is 0.3.
  static QuantizedTensor blank(const Dims& shape, Scheme scheme, Device device = Device::cpu());
  // By the scalar arithmetic.
  static QuantizedTensor of(const ConstView& x, Scheme scheme);

  QuantizedTensor on(Device device) const;
  QuantizedView view() { return {data, scale, scheme}; }
  ConstQuantizedView view() const { return {data, scale, scheme}; }
};

// For contiguous views on any device.
testing::AssertionResult same_bits(const ConstView& actual, const ConstView& expected);
testing::AssertionResult same_bits(const QuantizedTensor& actual, const QuantizedTensor& expected);

// That `call` throws an Error whose message contains `words`.
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words);

}  // namespace samebits::test
