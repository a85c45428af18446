// A result on the CPU follows neither the caller's floating-point state nor the number of threads.
#include <cfenv>

#include "cpp/support.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace samebits::test {
namespace {

class Environment : public OnTarget {
 protected:
  void TearDown() override {
    std::fesetenv(FE_DFL_ENV);
    set_num_threads(threads_);
    OnTarget::TearDown();
  }

  // Every kind of step, on values that rounding and flushing would both change.
  std::vector<Tensor> compute() const {
    std::vector<Tensor> results;
    const auto result = [&](const Dims& shape, DType dtype) {
      return results.emplace_back(shape, dtype).view();
    };
    for (const Tensor& x : inputs_) {
      const DType dtype = x.view().dtype;
      const ConstView few = x.view().narrow(0, 0, 6);
      linear(result({6, 300}, DType::kFloat32), few, x, {}, {.shards = 2});
      linear(result({6, 300}, dtype), few, x, {}, {.shards = 4});
      scalar::linear(result({6, 6}, dtype), few, few, {.shards = 4});
      rms_norm(result({300, 64}, dtype), x, {}, {.eps = 0});
      softmax(result({300, 64}, DType::kFloat32), x, {});
      mean(result({300}, DType::kFloat32), x, {});
      matmul(result({6, 300}, dtype), few, x.view().transpose(0, 1), {}, {.alpha = 0.1});
      quantize({result({300, 64}, DType::kFloat8E4M3), result({300, 1}, DType::kFloat32)}, x, {});
      const std::array sums = {result({150, 64}, dtype), result({150, 64}, dtype)};
      launch([&](Group& group) { group.reduce_scatter(sums[group.rank()], x, {}); }, 2);
    }
    return results;
  }

  void expect_unchanged(const std::vector<Tensor>& results) const {
    for (std::size_t i = 0; i < results.size(); ++i) {
      EXPECT_TRUE(same_bits(results[i], expected_[i])) << "result " << i;
    }
  }

 private:
  static std::vector<Tensor> make_inputs() {
    std::mt19937 random(3);
    std::vector<Tensor> inputs;
    for (const DType dtype : kFloats) {
      for (const Values values : {Values::kOrdinary, Values::kTiny, Values::kTiny, Values::kWide}) {
        inputs.push_back(random_tensor(random, {300, 64}, dtype, values));
      }
    }
    return inputs;
  }

  int threads_ = num_threads();
  std::vector<Tensor> inputs_ = make_inputs();
  std::vector<Tensor> expected_ = compute();
};

TEST_P(Environment, RoundingModeChangesNothingAndIsKept) {
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    std::fesetround(mode);
    expect_unchanged(compute());
    const volatile float tiny = 0x1p-30F;
    EXPECT_EQ(1.0F + tiny > 1.0F, mode == FE_UPWARD);
    EXPECT_EQ(1.0F - tiny < 1.0F, mode != FE_UPWARD);
  }
}

#ifdef __x86_64__
TEST_P(Environment, FlushToZeroChangesNothingAndIsKept) {
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
  expect_unchanged(compute());
  EXPECT_EQ(_MM_GET_FLUSH_ZERO_MODE(), _MM_FLUSH_ZERO_ON);
  EXPECT_EQ(_MM_GET_DENORMALS_ZERO_MODE(), _MM_DENORMALS_ZERO_ON);
}
#endif

TEST_P(Environment, NumberOfThreadsChangesNothing) {
  for (const int threads : {1, 7}) {
    set_num_threads(threads);
    expect_unchanged(compute());
  }
}

SAMEBITS_RUN_ON(Environment, cpu_targets());

}  // namespace
}  // namespace samebits::test
