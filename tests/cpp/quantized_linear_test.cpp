#include <algorithm>

#include "cli/safetensors.h"
#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

using enum Scheme;

constexpr Scheme kFp8Schemes[] = {kTensor, kToken, kGroup, kBlock};

class QuantizedLinear : public OnTarget {
 protected:
  struct Case {
    Dims x;
    std::int64_t n;
    std::int64_t shards = 1;
    DType out = DType::kBFloat16;
  };

  // `linear` of a plain or a quantized x, with a workspace, in every plan.
  template <class X>
  static void expect(const ConstView& expected, const X& x, const ConstQuantizedView& w,
                     LinearOptions options) {
    Tensor workspace = poisoned({linear_workspace_bytes(x, w)}, DType::kFloat8E4M3, device());
    options.workspace = {static_cast<std::byte*>(workspace.view().data),
                         static_cast<std::size_t>(workspace.view().bytes())};
    const Tensor poison = poisoned(expected.shape, expected.dtype, device());
    Tensor out(expected.shape, expected.dtype, device());
    for_each_plan(device(), [&] {
      copy(out, poison, {});
      linear(out, x, w, {}, options);
      EXPECT_TRUE(same_bits(out, expected));
    });
  }

  // Rows and runs of 32 differ in size, so that a scale from the wrong place shows.
  Tensor operand(const Dims& shape, Values values) {
    std::vector<float> floats = floats_of(random_tensor(random_, shape, DType::kBFloat16, values));
    float factor = 1;
    for (std::size_t i = 0; i < floats.size(); ++i) {
      if (i % 32 == 0) factor = 4.0F / static_cast<float>(1 + random_() % 32);
      floats[i] *= factor;
    }
    return tensor_of(floats, shape, DType::kBFloat16);
  }

  void check(const Case& c, Scheme x_scheme, Scheme w_scheme, Values values = Values::kOrdinary) {
    SCOPED_TRACE(formatted("{} x {}, {} shards, {} x {} to {}, values {}", to_string(c.x), c.n,
                           c.shards, to_string(x_scheme), to_string(w_scheme), to_string(c.out),
                           static_cast<int>(values)));
    const Tensor plain = operand(c.x, values);
    const auto x = QuantizedTensor::of(plain, x_scheme);
    const auto w = QuantizedTensor::of(operand({c.n, c.x[-1]}, values), w_scheme);
    const Tensor bias = random_tensor(random_, {c.n}, random_() % 2 == 0 ? c.out : DType::kFloat32);
    Dims shape = c.x;
    shape[-1] = c.n;
    Tensor expected(shape, c.out);
    oracle(expected, x.view(), w.view(), {bias.view(), c.shards});

    const auto device_w = w.on(device());
    const Tensor device_bias = upload(bias);
    const LinearOptions options{device_bias.view(), c.shards};
    expect(expected, std::as_const(x).on(device()).view(), device_w.view(), options);
    if (x_scheme == kGroup || x_scheme == kMxfp8)
      expect(expected, upload(plain), device_w.view(), options);
  }

  virtual void oracle(const View& out, const ConstQuantizedView& x, const ConstQuantizedView& w,
                      const LinearOptions& options) {
    scalar::linear(out, x, w, options);
  }

  std::mt19937 random_{5};
};

TEST_P(QuantizedLinear, ReproducesTheHardwareVectors) {
  const cli::Safetensors file("tests/data/hopper_vectors.safetensors");
  const Tensor one = upload(tensor_of({1}, {}, DType::kFloat32));
  int cases = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (!name.starts_with("e4m3") || !name.ends_with(".x")) continue;
    const std::string stem = name.substr(0, name.size() - 1);
    const Tensor x = upload(file.tensor(name));
    const Tensor w = upload(file.tensor(stem + "w"));
    SCOPED_TRACE(name);
    expect(file.tensor(stem + "promoted"), ConstQuantizedView{x, one, kStatic}, {w, one, kStatic},
           {});
    ++cases;
  }
  EXPECT_EQ(cases, 17);
}

TEST_P(QuantizedLinear, Fp8EqualsTheScalarArithmeticInEveryPairing) {
  for (const Scheme x_scheme : kFp8Schemes) {
    for (const Scheme w_scheme : kFp8Schemes) {
      for (const Case& c : {Case{{5, 144}, 136},
                            {{3, 7}, 5},
                            {{2, 3, 384}, 24, 3},
                            {{3, 0}, 8, 2},
                            {{0, 128}, 8}}) {
        check({c.x, c.n, c.shards, kFloats[random_() % 3]}, x_scheme, w_scheme,
              kAllValues[random_() % 4]);
      }
    }
  }
}

TEST_P(QuantizedLinear, RowScalesTakeShardsOfAnyLength) {
  for (const Case& c : {Case{{3, 3 * 144}, 40, 3}, {{3, 7 * 50}, 9, 7}, {{2, 16 * 32}, 16, 16}}) {
    check(c, kToken, kToken);
  }
}

TEST_P(QuantizedLinear, Mxfp8EqualsTheProductOfItsWidenedOperands) {
  const Case cases[] = {{{5, 256}, 72, 2},       {{17, 384}, 9}, {{9, 3 * 48}, 100, 3}, {{3, 7}, 5},
                        {{2, 3, 3 * 50}, 24, 3}, {{3, 0}, 8, 2}, {{0, 128}, 8}};
  for (const Case& c : cases) {
    for (const Values values : kAllValues)
      check({c.x, c.n, c.shards, kFloats[random_() % 3]}, kMxfp8, kMxfp8, values);
  }
}

TEST_P(QuantizedLinear, Mxfp8WidensEveryValueAtEveryScale) {
  // Row r of the weight has value r alone, and the rows of x pick out one column each.
  auto w = QuantizedTensor::blank({256, 128}, kMxfp8);
  auto* data = static_cast<std::uint8_t*>(w.data.view().data);
  std::fill_n(data, 256 * 128, 0);
  for (int row = 0; row < 256; ++row) data[row * 128 + row % 128] = row;
  const auto x =
      QuantizedTensor::of(tensor_of(std::vector(128, 1.0F), {1, 128}, DType::kFloat32), kMxfp8);
  for (const int scale :
       {0, 1, 7, 10, 100, 126, 127, 128, 134, 135, 136, 245, 246, 247, 254, 255}) {
    SCOPED_TRACE(scale);
    std::fill_n(static_cast<std::uint8_t*>(w.scale.view().data), 256 * 4, scale);
    Tensor expected({1, 256}, DType::kFloat32);
    scalar::linear(expected, x.view(), w.view());
    expect(expected, x.on(device()).view(), w.on(device()).view(), {});
  }
}

TEST_P(QuantizedLinear, TotalOfMinusZeroSurvivesAShardThatEndsWithinAStage) {
  const auto operand = [&](float value) {
    return QuantizedTensor{tensor_of(std::vector(128, value), {1, 128}, DType::kFloat8E4M3),
                           tensor_of({0x1p-74F}, {1, 1}, DType::kFloat32), kGroup}
        .on(device());
  };
  expect(tensor_of({-0.0F}, {1, 1}, DType::kFloat32), operand(0x1p-9F).view(),
         operand(-0x1p-9F).view(), {});
}

TEST_P(QuantizedLinear, IsTheSameForAnyStrides) {
  for (const auto& [x_scheme, w_scheme] :
       {std::pair{kGroup, kBlock}, {kToken, kToken}, {kMxfp8, kMxfp8}}) {
    const auto x = QuantizedTensor::of(operand({20, 256}, Values::kOrdinary), x_scheme);
    const auto w = QuantizedTensor::of(operand({40, 256}, Values::kOrdinary), w_scheme);
    Tensor expected({20, 40}, DType::kBFloat16);
    scalar::linear(expected, x.view(), w.view());
    for (const auto& [strides, offset] :
         {std::pair{Dims{272, 1}, 0}, {{272, 1}, 1}, {{1, 48}, 0}, {{601, 2}, 0}}) {
      for (int odd = 0; odd < 4; ++odd) {
        const auto placed = [&](int which, const ConstView& view) {
          return place(view, which == odd ? strides : view.strides, which == odd ? offset : 0,
                       device());
        };
        const Placed parts[] = {placed(0, x.data), placed(1, x.scale), placed(2, w.data),
                                placed(3, w.scale)};
        expect(expected, ConstQuantizedView{parts[0].view, parts[1].view, x_scheme},
               {parts[2].view, parts[3].view, w_scheme}, {});
      }
    }
  }
}

SAMEBITS_RUN_ON(QuantizedLinear, every_target());

// Too large for the scalar loops to check.
class GpuQuantizedLinear : public QuantizedLinear {
  void oracle(const View& out, const ConstQuantizedView& x, const ConstQuantizedView& w,
              const LinearOptions& options) override {
    std::vector<std::byte> workspace(linear_workspace_bytes(x, w));
    linear(out, x, w, {}, {options.bias, options.shards, workspace});
  }
};

// Blocks take several tiles, both rings wrap, and shards end within stages and batches of scales.
TEST_P(GpuQuantizedLinear, EveryPlanEqualsTheCpu) {
  check({{1700, 256}, 1816}, kToken, kToken);
  check({{1100, 8 * 144}, 1160, 8, DType::kFloat16}, kToken, kTensor);
  check({{1100, 3 * 640}, 1160, 3}, kGroup, kBlock);
  check({{530, 4 * 384}, 520, 4}, kBlock, kGroup);
  check({{530, 1100}, 520, 1, DType::kFloat32}, kGroup, kToken);
  check({{19, 128 * 75}, 1100}, kGroup, kBlock);
  check({{1100, 3 * 384}, 1160, 3}, kMxfp8, kMxfp8);
  check({{300, 8 * 128}, 1004, 8, DType::kFloat16}, kMxfp8, kMxfp8, Values::kSpecial);
  check({{19, 128 * 40}, 9000}, kMxfp8, kMxfp8);
  // Here a row's scales are copied four at a time.
  check({{1100, 3 * 1024}, 1160, 3}, kGroup, kBlock);
  check({{37, 128 * 100}, 520}, kGroup, kGroup);
  check({{700, 2 * 1536}, 1160, 2}, kMxfp8, kMxfp8);
}

SAMEBITS_RUN_ON(GpuQuantizedLinear, std::vector<std::string>{"cuda"});

}  // namespace
}  // namespace samebits::test
