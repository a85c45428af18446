#include <cmath>

#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

enum class Producer : std::uint8_t { kNone, kRelu2, kSiluMul, kRmsNorm, kAddRmsNorm };
constexpr Producer kProducers[] = {Producer::kNone, Producer::kRelu2, Producer::kSiluMul,
                                   Producer::kRmsNorm, Producer::kAddRmsNorm};

class Quantize : public OnTarget {
 protected:
  // For every scheme: the fused kernel gives what the scalar steps give one by one.
  void check(Producer producer, const Dims& shape, DType dtype, Values values) {
    SCOPED_TRACE(formatted("producer {}, {} {}, values {}", static_cast<int>(producer),
                           to_string(dtype), to_string(shape), static_cast<int>(values)));
    Dims x_shape = shape;
    if (producer == Producer::kSiluMul) x_shape[-1] *= 2;
    const Tensor x = random_tensor(random_, x_shape, dtype, values);
    const Tensor residual = random_tensor(random_, shape, dtype);
    const Tensor weight = random_tensor(random_, {shape[-1]}, kFloats[random_() % 3]);
    const double eps = random_() % 2 == 0 ? 0 : 1e-6;
    Tensor plain(shape, dtype);
    Tensor total = Tensor::copy_of(residual, Device::cpu());
    if (producer == Producer::kNone) copy(plain, x, {});
    if (producer == Producer::kRelu2) scalar::relu2(plain, x);
    if (producer == Producer::kSiluMul) scalar::silu_mul(plain, x);
    if (producer == Producer::kRmsNorm) scalar::rms_norm(plain, x, {weight.view(), eps});
    if (producer == Producer::kAddRmsNorm)
      scalar::add_rms_norm(plain, total, x, residual, {weight.view(), eps});

    const Tensor input = upload(x);
    const Tensor device_weight = upload(weight);
    const NormOptions options{device_weight.view(), eps};
    for (const Scheme scheme : kSchemes) {
      auto out = QuantizedTensor::blank(shape, scheme, device());
      Tensor in_place = upload(residual);
      if (producer == Producer::kNone) quantize(out.view(), input, {});
      if (producer == Producer::kRelu2) relu2(out.view(), input, {});
      if (producer == Producer::kSiluMul) silu_mul(out.view(), input, {});
      if (producer == Producer::kRmsNorm) rms_norm(out.view(), input, {}, options);
      if (producer == Producer::kAddRmsNorm)
        add_rms_norm(out.view(), in_place, input, in_place, {}, options);
      EXPECT_TRUE(same_bits(out, QuantizedTensor::of(plain, scheme))) << to_string(scheme);
      EXPECT_TRUE(same_bits(in_place, total)) << to_string(scheme);
    }
  }

  std::mt19937 random_{3};
};

TEST_P(Quantize, FusedEqualsTheScalarStepsOnRaggedShapes) {
  const Dims shapes[] = {{1},     {1, 1},   {3, 7},    {2, 0},   {0, 128},     {0},      {2, 0, 40},
                         {5, 40}, {33, 64}, {130, 24}, {9, 136}, {2, 129, 33}, {2, 2056}};
  for (const Dims& shape : shapes) {
    for (const Producer producer : kProducers) {
      for (const Values values : kAllValues) check(producer, shape, kFloats[random_() % 3], values);
    }
  }
}

TEST_P(Quantize, DequantizeEqualsTheScalarArithmetic) {
  for (const Dims& shape : {Dims{3, 7}, {0, 8}, {2, 130, 136}, {3, 2184}, {2, 2051}}) {
    for (const Scheme scheme : kSchemes) {
      for (const DType dtype : kFloats) {
        const auto x = QuantizedTensor::of(
            random_tensor(random_, shape, DType::kFloat32, kAllValues[random_() % 4]), scheme);
        Tensor expected(shape, dtype);
        scalar::dequantize(expected, x.view());
        Tensor out = poisoned(shape, dtype, device());
        dequantize(out, x.on(device()).view(), {});
        EXPECT_TRUE(same_bits(out, expected)) << to_string(scheme);
      }
    }
  }
}

TEST_P(Quantize, IsTheSameForAnyStridesAndWritesNothingElse) {
  const Tensor x = random_tensor(random_, {2, 131, 136}, DType::kBFloat16);
  const Dims layouts[] = {{131 * 136, 136, 1}, {20000, 144, 1}, {137, 274, 1}, {1, 2, 262}};
  for (const Scheme scheme : kSchemes) {
    const auto expected = QuantizedTensor::of(x, scheme);
    const auto blank = QuantizedTensor::blank(x.view().shape, scheme);
    const Dims scale_strides = scheme == Scheme::kStatic ? Dims{} : Dims{1, 3, 400};
    for (const Dims& strides : layouts) {
      const Placed data = place(blank.data, strides, 16, device());
      const Placed scale = place(blank.scale, scale_strides, 1, device());
      quantize({data.view, scale.view, scheme}, place(x, strides, 8, device()).view, {});
      EXPECT_TRUE(same_bits(data.memory, place(expected.data, strides, 16, Device::cpu()).memory));
      EXPECT_TRUE(
          same_bits(scale.memory, place(expected.scale, scale_strides, 1, Device::cpu()).memory));
    }
  }
}

TEST_P(Quantize, NanOrInfinitySpoilsOnlyItsOwnRow) {
  const Tensor x = tensor_of({0, 0, NAN, 1, INFINITY, -1, 896, -2}, {4, 2}, DType::kBFloat16);
  auto out = QuantizedTensor::blank({4, 2}, Scheme::kToken, device());
  quantize(out.view(), upload(x), {});
  EXPECT_TRUE(same_bits(out.scale, tensor_of({1e-8F, NAN, INFINITY, 2}, {4, 1}, DType::kFloat32)));
  EXPECT_TRUE(same_bits(
      out.data, tensor_of({0, 0, NAN, NAN, NAN, -0.0F, 448, -1}, {4, 2}, DType::kFloat8E4M3)));
}

TEST_P(Quantize, NoValuesGetTheLeastScale) {
  for (const auto& [shape, scheme] : {std::pair{Dims{1, 0}, Scheme::kToken},
                                      {{0, 8}, Scheme::kTensor},
                                      {{999, 0}, Scheme::kTensor}}) {
    auto out = QuantizedTensor::blank(shape, scheme, device());
    quantize(out.view(), Tensor(shape, DType::kFloat16, device()), {});
    EXPECT_EQ(floats_of(out.scale), std::vector{1e-8F});
  }
}

SAMEBITS_RUN_ON(Quantize, every_target());

// Every layout of the GPU's threads: pieces of a row, clusters, bands, and several spans of each.
class LargeQuantize : public Quantize {};

TEST_P(LargeQuantize, FusedEqualsTheScalarSteps) {
  const Dims shapes[] = {{16, 7168}, {70, 1032}, {140, 2312}, {129, 2051}, {2, 40000}, {1, 270001}};
  for (const Dims& shape : shapes) {
    for (const Producer producer : kProducers) {
      check(producer, shape, random_() % 4 == 0 ? DType::kFloat32 : kFloats[random_() % 2],
            Values::kOrdinary);
    }
  }
}

SAMEBITS_RUN_ON(LargeQuantize, std::vector<std::string>{"cuda"});

TEST(QuantizedView, NarrowsWithItsScalesAndRefusesToCutOne) {
  std::mt19937 random(4);
  const Tensor x = random_tensor(random, {300, 300}, DType::kBFloat16);
  for (const Scheme scheme : kSchemes) {
    const auto whole = QuantizedTensor::of(x, scheme);
    Tensor wide({300, 300}, DType::kFloat32);
    dequantize(wide, whole.view(), {});
    Tensor pieces = poisoned({300, 300}, DType::kFloat32);
    for (const auto& [start, length] : {std::pair{0, 128}, {128, 172}, {300, 0}}) {
      for (const int first : {0, 256}) {
        const int count = first == 0 ? 256 : 44;
        dequantize(pieces.view().narrow(0, first, count).narrow(1, start, length),
                   whole.view().narrow(0, first, count).narrow(-1, start, length), {});
      }
    }
    EXPECT_TRUE(same_bits(pieces, wide)) << to_string(scheme);
  }
  const auto blocks = QuantizedTensor::of(x, Scheme::kBlock);
  EXPECT_TRUE(
      refuses([&] { blocks.view().narrow(0, 64, 64); },
              "a cut at 64 of dimension 0 is inside a \"block\" scale; use a multiple of 128"));
  EXPECT_TRUE(refuses([&] { QuantizedTensor::of(x, Scheme::kMxfp8).view().narrow(1, 32, 48); },
                      "a cut at 80"));
}

}  // namespace
}  // namespace samebits::test
