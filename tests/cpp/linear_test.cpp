#include "cli/safetensors.h"
#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

class Linear : public OnTarget {
 protected:
  struct Case {
    std::int64_t m, n, k, shards;
  };

  // Holds every plan to `oracle`, which computes on the CPU.
  template <class Oracle>
  void check(const Case& c, DType dtype, DType out_dtype, Values values, bool biased,
             Oracle oracle) {
    SCOPED_TRACE(formatted("{} x {} x {}, {} shards, {} to {}, values {}, bias {}", c.m, c.n, c.k,
                           c.shards, to_string(dtype), to_string(out_dtype),
                           static_cast<int>(values), biased));
    const Tensor x = random_tensor(random_, {c.m, c.k}, dtype, values);
    const Tensor w = random_tensor(random_, {c.n, c.k}, dtype, values);
    const Tensor bias = random_tensor(random_, {c.n}, out_dtype, values);
    const auto options = [&](const Tensor& where) {
      return LinearOptions{biased ? std::optional(where.view()) : std::nullopt, c.shards};
    };
    Tensor expected({c.m, c.n}, out_dtype);
    oracle(expected, x, w, options(bias));

    const Tensor device_x = upload(x);
    const Tensor device_bias = upload(bias);
    const Tensor poison = poisoned({c.m, c.n}, out_dtype, device());
    Tensor out({c.m, c.n}, out_dtype, device());
    for (const Dims& strides : {Dims{c.k, 1}, Dims{1, c.n}}) {
      const Placed device_w = place(w, strides, 0, device());
      for_each_plan(device(), [&] {
        copy(out, poison, {});
        linear(out, device_x, device_w.view, {}, options(device_bias));
        EXPECT_TRUE(same_bits(out, expected)) << "weight strides " << to_string(strides);
      });
    }
  }

  void check(const Case& c, DType dtype, DType out_dtype, Values values, bool biased) {
    check(c, dtype, out_dtype, values, biased,
          [](const View& out, const ConstView& x, const ConstView& w,
             const LinearOptions& options) { scalar::linear(out, x, w, options); });
  }

  std::mt19937 random_{1};
};

TEST_P(Linear, ReproducesTheHardwareVectors) {
  const cli::Safetensors file("tests/data/hopper_vectors.safetensors");
  int cases = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (!name.ends_with(".y") || name.starts_with("e4m3")) continue;
    const std::string stem = name.substr(0, name.size() - 1);
    const Tensor x = upload(file.tensor(stem + "x"));
    const Tensor w = upload(file.tensor(stem + "w"));
    const ConstView recorded = file.tensor(name);
    for_each_plan(device(), [&] {
      Tensor y = poisoned(recorded.shape, DType::kFloat32, device());
      linear(y, x, w, {});
      EXPECT_TRUE(same_bits(y, recorded)) << name;
    });
    ++cases;
  }
  EXPECT_EQ(cases, 68);
}

TEST_P(Linear, EqualsTheScalarArithmeticOnRaggedShapes) {
  const Case cases[] = {{1, 1, 1, 1},   {3, 5, 7, 1},      {5, 40, 136, 1}, {9, 33, 300, 3},
                        {6, 24, 56, 7}, {2, 136, 176, 11}, {7, 9, 37, 37}};
  for (const Case& c : cases) {
    for (const DType dtype : kFloats) {
      for (const Values values : kAllValues) {
        check(c, dtype, kFloats[random_() % 3], values, random_() % 2 == 0);
      }
    }
  }
}

// Whole panels and a ragged one at any vector width, with shards that end inside a word, a step, a
// vector and a slab.
TEST_P(Linear, FewRowsEqualTheScalarArithmeticInWholeAndRaggedPanels) {
  const Case cases[] = {{1, 64, 256, 1}, {1, 83, 2 * 177, 2}, {3, 49, 3 * 48, 3}, {5, 32, 161, 1}};
  for (const Case& c : cases) {
    for (const DType dtype : kFloats) {
      for (const Values values : kAllValues) check(c, dtype, DType::kFloat32, values, false);
    }
  }
}

// A value's exponent shows only in how much its step keeps of the other products, so each has a
// neighbour, on one side or the other.
TEST_P(Linear, UnpacksEverySixteenBitValueOfEitherOperand) {
  constexpr std::int64_t kValues = 1 << 16;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Tensor all = [&] {
      Tensor pairs = random_tensor(random_, {kValues, 2}, dtype);
      auto* bits = static_cast<std::uint16_t*>(pairs.view().data);
      for (std::int64_t i = 0; i < kValues; ++i) bits[2 * i + random_() % 2] = i;
      return pairs;
    }();
    const Tensor row = tensor_of({1.99F, -1.33F}, {1, 2}, dtype);
    for (const auto& [x, w] : {std::pair{row.view(), all.view()}, {all.view(), row.view()}}) {
      Tensor expected({x.shape[0], w.shape[0]}, DType::kFloat32);
      scalar::linear(expected, x, w);
      Tensor out = poisoned(expected.view().shape, DType::kFloat32, device());
      linear(out, upload(x), upload(w), {});
      EXPECT_TRUE(same_bits(out, expected)) << to_string(dtype) << to_string(x.shape);
    }
  }
}

TEST_P(Linear, KeepsTheTreeForAnyNumberOfShards) {
  for (const std::int64_t shards : {2, 3, 4, 5, 6, 8, 13, 15, 16, 17, 32, 33, 100}) {
    check({3, 16, 8 * shards, shards}, DType::kBFloat16, DType::kBFloat16, Values::kOrdinary, true);
  }
  check({2, 8, 8 * kMaxShards, kMaxShards}, DType::kFloat16, DType::kFloat32, Values::kOrdinary,
        false);
}

TEST_P(Linear, CarriesAStepThatNeeds33Bits) {
  // The first step leaves nearly 2 in the total; the second adds sixteen products of nearly 4.
  const float nearly_two = 2.0F - 0x1p-7F;
  std::vector<float> x(32, nearly_two);
  std::vector<float> w(32, nearly_two);
  std::fill(x.begin(), x.begin() + 15, 0.0F);
  w[15] = 1.0F;
  Tensor y({1, 1}, DType::kFloat32, device());
  linear(y, upload(tensor_of(x, {1, 32}, DType::kBFloat16)),
         upload(tensor_of(w, {1, 32}, DType::kBFloat16)), {});
  EXPECT_EQ(floats_of(y)[0], nearly_two + 16 * nearly_two * nearly_two);
}

TEST_P(Linear, ResumesFromATotalThatIsSubnormal) {
  std::vector<float> x(512);
  x[0] = 0x1.8p-70F;
  Tensor y({1, 1}, DType::kFloat32, device());
  const Tensor operand = upload(tensor_of(x, {1, 512}, DType::kBFloat16));
  linear(y, operand, operand, {});
  EXPECT_EQ(floats_of(y)[0], 0x1.2p-139F);
}

TEST_P(Linear, GivesTheBiasWhenKIsZeroAndNothingWhenEmpty) {
  for (const Case& c : {Case{3, 5, 0, 1}, {3, 5, 0, 4}, {0, 8, 128, 2}, {4, 0, 128, 1}}) {
    check(c, DType::kBFloat16, DType::kBFloat16, Values::kSpecial, true);
  }
}

TEST_P(Linear, IsTheSameForAnyStridesAndWritesNothingElse) {
  constexpr std::int64_t kM = 70, kN = 76, kK = 100;
  const Tensor x = random_tensor(random_, {kM, kK}, DType::kBFloat16);
  const Tensor w = random_tensor(random_, {kN, kK}, DType::kBFloat16);
  Tensor expected({kM, kN}, DType::kBFloat16);
  scalar::linear(expected, x, w);
  struct Layout {
    Dims strides;
    std::int64_t offset;
  };
  const Layout plain{{104, 1}, 0};
  for (const Layout& odd :
       {plain, Layout{{104, 1}, 1}, {{101, 1}, 0}, {{1, 80}, 0}, {{1, 77}, 3}, {{208, 2}, 0}}) {
    for (int operand = 0; operand < 3; ++operand) {
      const auto placed = [&](int which, const Tensor& tensor) {
        const Layout& layout = which == operand ? odd : plain;
        return place(tensor, layout.strides, layout.offset, device());
      };
      const Placed placed_x = placed(0, x);
      const Placed placed_w = placed(1, w);
      const Placed wanted = placed(2, expected);
      for_each_plan(device(), [&] {
        const Placed out = placed(2, poisoned({kM, kN}, DType::kBFloat16));
        linear(out.view, placed_x.view, placed_w.view, {});
        EXPECT_TRUE(same_bits(out.memory, wanted.memory))
            << "operand " << operand << " with strides " << to_string(odd.strides);
      });
    }
  }
}

TEST_P(Linear, TakesLeadingDimensionsThatDoNotMerge) {
  const Tensor x = random_tensor(random_, {2, 3, 2, 5, 64}, DType::kFloat16);
  const Tensor w = random_tensor(random_, {72, 64}, DType::kFloat16);
  const Tensor device_x = upload(x);
  const Tensor device_w = upload(w);
  for (const auto& [first, second] : {std::pair{0, 1}, {1, 2}, {0, 3}, {2, 3}}) {
    Dims shape = x.view().transpose(first, second).shape;
    shape[-1] = 72;
    Tensor expected(shape, DType::kFloat16);
    scalar::linear(expected, x.view().transpose(first, second), w, {.shards = 2});
    for_each_plan(device(), [&] {
      Tensor out = poisoned(shape, DType::kFloat16, device());
      linear(out, device_x.view().transpose(first, second), device_w, {}, {.shards = 2});
      EXPECT_TRUE(same_bits(out, expected));
    });
  }
}

TEST_P(Linear, MatmulBroadcastsOperandsAndAddendInEveryPlan) {
  struct Shapes {
    Dims a, b, addend;
  };
  const Shapes cases[] = {{{3, 9, 32}, {3, 32, 72}, {3, 9, 72}},
                          {{2, 1, 9, 32}, {3, 32, 72}, {2, 1, 9, 1}},
                          {{2, 3, 9, 32}, {2, 1, 32, 72}, {3, 1, 72}},
                          {{2, 1, 2, 3, 16}, {3, 1, 16, 8}, {}},
                          {{9, 32}, {2, 32, 72}, {72}},
                          {{2, 1, 67, 32}, {3, 32, 72}, {3, 67, 1}},
                          {{32}, {2, 32, 72}, {2, 1}},
                          {{2, 70, 32}, {32}, {70}},
                          {{32}, {32}, {}}};
  for (const Shapes& shapes : cases) {
    for (const DType dtype : kFloats) {
      const Tensor a = random_tensor(random_, shapes.a, dtype);
      const Tensor b = random_tensor(random_, shapes.b, dtype);
      const Tensor addend = random_tensor(random_, shapes.addend, dtype);
      const double beta = random_() % 4 == 0 ? 0 : 0.3;
      const Dims shape = matmul_shape(shapes.a, shapes.b);
      Tensor expected(shape, dtype);
      scalar::matmul(expected, a, b, {addend.view(), -1.7, beta, 2});
      const std::array inputs = {upload(a), upload(addend)};
      Dims along_k = b.view().strides;
      if (along_k.size() > 1) along_k[-1] = shapes.b[-2], along_k[-2] = 1;
      for (const Dims& strides : {b.view().strides, along_k}) {
        const Placed right = place(b, strides, 0, device());
        for_each_plan(device(), [&] {
          Tensor out = poisoned(shape, dtype, device());
          matmul(out, inputs[0], right.view, {}, {inputs[1].view(), -1.7, beta, 2});
          EXPECT_TRUE(same_bits(out, expected)) << to_string(shapes.a) << to_string(shapes.b);
        });
      }
    }
  }
}

TEST_P(Linear, Fp32ChainThatUnderflowsIsPlusZero) {
  Tensor y({1, 1}, DType::kFloat32, device());
  linear(y, upload(tensor_of(std::vector(16, -0x1p-100F), {1, 16}, DType::kFloat32)),
         upload(tensor_of(std::vector(16, 0x1p-100F), {1, 16}, DType::kFloat32)), {});
  EXPECT_TRUE(same_bits(y, tensor_of({0.0F}, {1, 1}, DType::kFloat32)));
}

SAMEBITS_RUN_ON(Linear, every_target());

// Too large for the scalar loops to check, or for the narrowest instruction sets to run.
class LargeLinear : public Linear {};

TEST_P(LargeLinear, SpansSeveralTilesAndSlabsOfK) {
  check({261, 136, 272, 2}, DType::kBFloat16, DType::kBFloat16, Values::kOrdinary, true);
  check({261, 136, 272, 2}, DType::kFloat32, DType::kFloat32, Values::kOrdinary, true);
}

TEST_P(LargeLinear, RowIsTheSameInAnyBatch) {
  const Tensor x = upload(random_tensor(random_, {300, 512}, DType::kBFloat16));
  const Tensor w = upload(random_tensor(random_, {264, 512}, DType::kBFloat16));
  Tensor whole({300, 264}, DType::kBFloat16, device());
  linear(whole, x, w, {}, {.shards = 4});
  for (const std::int64_t rows : {1, 8, 63, 64, 65, 129, 257}) {
    Tensor part = poisoned({rows, 264}, DType::kBFloat16, device());
    linear(part, x.view().narrow(0, 41, rows), w, {}, {.shards = 4});
    EXPECT_TRUE(same_bits(part, whole.view().narrow(0, 41, rows)));
  }
}

SAMEBITS_RUN_ON(LargeLinear, both_devices());

class GpuLinear : public Linear {};

// Blocks take several tiles, the ring wraps, and chains are both longer and shorter than the
// settling of the tile before.
TEST_P(GpuLinear, EveryPlanEqualsTheCpu) {
  const auto cpu = [](const View& out, const ConstView& x, const ConstView& w,
                      const LinearOptions& options) { linear(out, x, w, {}, options); };
  check({2100, 2312, 128, 1}, DType::kBFloat16, DType::kBFloat16, Values::kOrdinary, true, cpu);
  check({1100, 1160, 16 * 24, 16}, DType::kFloat16, DType::kFloat16, Values::kOrdinary, false, cpu);
  check({530, 1032, 7 * 328, 7}, DType::kBFloat16, DType::kBFloat16, Values::kOrdinary, true, cpu);
  check({530, 1032, 5 * 200, 5}, DType::kFloat16, DType::kFloat32, Values::kOrdinary, true, cpu);
  check({200, 1000, 8 * 136, 8}, DType::kBFloat16, DType::kBFloat16, Values::kSpecial, true, cpu);
  check({1700, 2312, 8 * 256, 8}, DType::kBFloat16, DType::kBFloat16, Values::kOrdinary, false,
        cpu);
  check({19, 4400, 4608, 1}, DType::kFloat16, DType::kFloat16, Values::kOrdinary, false, cpu);
}

// As in a weight's gradient, K is the outer dimension of both operands.
TEST_P(GpuLinear, EveryPlanForTransposedOperandsEqualsTheCpu) {
  const Case cases[] = {{2104, 2312, 75, 1}, {8, 136, 1000, 1}, {328, 520, 4 * 100, 4}};
  for (const Case& c : cases) {
    for (const auto& [dtype, out_dtype] :
         {std::pair{DType::kBFloat16, DType::kBFloat16}, {DType::kFloat16, DType::kFloat32}}) {
      const Tensor a = random_tensor(random_, {c.k, c.m}, dtype);
      const Tensor b = random_tensor(random_, {c.k, c.n}, dtype);
      Tensor expected({c.m, c.n}, out_dtype);
      matmul(expected, a.view().transpose(0, 1), b, {}, {.shards = c.shards});
      const std::array inputs = {upload(a), upload(b), poisoned({c.m, c.n}, out_dtype, device())};
      Tensor out({c.m, c.n}, out_dtype, device());
      for_each_plan(device(), [&] {
        copy(out, inputs[2], {});
        matmul(out, inputs[0].view().transpose(0, 1), inputs[1], {}, {.shards = c.shards});
        EXPECT_TRUE(same_bits(out, expected)) << c.m << " x " << c.n << " x " << c.k;
      });
    }
  }
}

SAMEBITS_RUN_ON(GpuLinear, std::vector<std::string>{"cuda"});

}  // namespace
}  // namespace samebits::test
