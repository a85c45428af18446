#include <cmath>

#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

// On both sides of a pack, a warp, a span of the CPU, a block and a cluster.
constexpr std::int64_t kWidths[] = {1,    2,    7,    8,    33,    128,   576,    1024,
                                    1025, 2049, 7168, 7171, 32768, 32769, 151936, 800001};

class Rowwise : public OnTarget {
 protected:
  template <class Check>
  void for_each_input(Check check) {
    for (const std::int64_t width : kWidths) {
      for (const DType dtype : kFloats) {
        for (const Values values : kAllValues) {
          if (width > 8192 && (values != Values::kOrdinary || dtype == DType::kFloat16)) continue;
          SCOPED_TRACE(formatted("width {}, values {}", width, static_cast<int>(values)));
          check(random_tensor(random_,
                              {width > 8192  ? 1
                               : width > 256 ? 3
                                             : 131,
                               width},
                              dtype, values));
        }
      }
    }
  }

  std::mt19937 random_{2};
};

TEST_P(Rowwise, RmsNormEqualsTheScalarArithmetic) {
  for_each_input([&](const Tensor& x) {
    const Dims& shape = x.view().shape;
    const Tensor weight = random_tensor(random_, {shape[1]}, kFloats[random_() % 3]);
    const bool weighted = random_() % 4 != 0;
    const auto options = [&](const Tensor& where) {
      return NormOptions{weighted ? std::optional(where.view()) : std::nullopt, 1e-5F};
    };
    Tensor expected(shape, x.view().dtype);
    scalar::rms_norm(expected, x, options(weight));
    Tensor out = poisoned(shape, x.view().dtype, device());
    Tensor in_place = upload(x);
    const Tensor device_weight = upload(weight);
    rms_norm(out, in_place, {}, options(device_weight));
    rms_norm(in_place, in_place, {}, options(device_weight));
    EXPECT_TRUE(same_bits(out, expected));
    EXPECT_TRUE(same_bits(in_place, expected));
  });
}

TEST_P(Rowwise, AddRmsNormEqualsTheScalarArithmeticInPlace) {
  for_each_input([&](const Tensor& x) {
    const ConstView like = x;
    const Tensor residual = random_tensor(random_, like.shape, like.dtype);
    Tensor expected(like.shape, like.dtype);
    Tensor expected_total(like.shape, like.dtype);
    scalar::add_rms_norm(expected, expected_total, x, residual);
    Tensor out = upload(x);
    Tensor total = upload(residual);
    add_rms_norm(out, total, out, total, {});
    EXPECT_TRUE(same_bits(out, expected));
    EXPECT_TRUE(same_bits(total, expected_total));
  });
}

TEST_P(Rowwise, SoftmaxesEqualTheScalarArithmetic) {
  for_each_input([&](const Tensor& x) {
    const DType dtype = random_() % 2 == 0 ? DType::kFloat32 : x.view().dtype;
    const bool takes_log = random_() % 2 == 0;
    Tensor expected(x.view().shape, dtype);
    (takes_log ? scalar::log_softmax : scalar::softmax)(expected, x);
    Tensor out = poisoned(x.view().shape, dtype, device());
    (takes_log ? log_softmax : softmax)(out, upload(x), {});
    EXPECT_TRUE(same_bits(out, expected)) << "log: " << takes_log;
  });
}

TEST_P(Rowwise, SumAndMeanEqualTheScalarArithmetic) {
  for_each_input([&](const Tensor& x) {
    const Dims shape{x.view().shape[0]};
    const DType dtype = kFloats[random_() % 3];
    Tensor expected(shape, dtype);
    Tensor out = poisoned(shape, dtype, device());
    scalar::sum(expected, x);
    sum(out, upload(x), {});
    EXPECT_TRUE(same_bits(out, expected));
    scalar::mean(expected, x);
    mean(out, upload(x), {});
    EXPECT_TRUE(same_bits(out, expected));
  });
}

TEST_P(Rowwise, ActivationsEqualTheScalarArithmetic) {
  for_each_input([&](const Tensor& x) {
    const ConstView like = x;
    Tensor expected(like.shape, like.dtype);
    scalar::relu2(expected, x);
    Tensor in_place = upload(x);
    relu2(in_place, in_place, {});
    EXPECT_TRUE(same_bits(in_place, expected));

    const Dims half{like.shape[0], like.shape[1] / 2};
    expected = Tensor(half, like.dtype);
    scalar::silu_mul(expected, like.narrow(1, 0, 2 * half[1]));
    Tensor out = poisoned(half, like.dtype, device());
    silu_mul(out, upload(x).view().narrow(1, 0, 2 * half[1]), {});
    EXPECT_TRUE(same_bits(out, expected));
  });
}

TEST_P(Rowwise, IsTheSameForAnyStridesAndWritesNothingElse) {
  const Tensor x = random_tensor(random_, {3, 4, 100}, DType::kBFloat16);
  Tensor expected(x.view().shape, DType::kBFloat16);
  scalar::rms_norm(expected, x);
  const Dims layouts[] = {{400, 100, 1}, {1000, 104, 1}, {101, 303, 1}, {1, 3, 12}};
  for (const Dims& in : layouts) {
    for (const Dims& strides : layouts) {
      const Placed out = place(poisoned(x.view().shape, DType::kBFloat16), strides, 8, device());
      rms_norm(out.view, place(x, in, 1, device()).view, {});
      EXPECT_TRUE(same_bits(out.memory, place(expected, strides, 8, Device::cpu()).memory));
    }
  }
}

SAMEBITS_RUN_ON(Rowwise, every_target());

}  // namespace
}  // namespace samebits::test
