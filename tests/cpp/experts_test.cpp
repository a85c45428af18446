// Grouped products in every plan, against `linear` and `matmul` of each expert alone.
#include <numeric>

#include "core/format.h"
#include "cpp/support.h"
#ifdef SAMEBITS_WITH_CUDA
#include "cuda/grouped_gemm.h"
#endif

namespace samebits::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;

template <class Void>
BasicView<Void> item(const BasicView<Void>& all, std::int64_t index) {
  BasicView<Void> part{all.narrow(0, index, 1).data, all.dtype, all.device, {}, {}};
  for (int dim = 1; dim < all.rank(); ++dim) {
    part.shape.push_back(all.shape[dim]);
    part.strides.push_back(all.strides[dim]);
  }
  return part;
}

class Experts : public OnTarget {
 protected:
  // Three rows before the first expert's, empty experts, and one on each side of every tile's edge.
  void SetUp() override {
    OnTarget::SetUp();
    std::vector<std::int32_t> counts = {3, 0, 1, 17, 0, 0, 16};
    if (device() != Device::cpu()) {
      counts.resize(40);
      counts.insert(counts.end(), {63, 65, 128, 129, 257, 1200, 0});
    }
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(offsets_));
  }

  std::int64_t experts() const { return std::ssize(offsets_) - 1; }
  std::int64_t rows() const { return offsets_.back() + 5; }
  Numbers offsets() const { return {offsets_, device()}; }
  Tensor random(const Dims& shape, DType dtype, Values values = Values::kOrdinary) {
    return upload(random_tensor(random_, shape, dtype, values));
  }
  static Tensor zeros(const Dims& shape, DType dtype) {
    return upload(tensor_of(std::vector<float>(element_count(shape)), shape, dtype));
  }
  template <class Matrix>
  Matrix rows_of(const Matrix& all, std::int64_t expert) const {
    return all.narrow(0, offsets_[expert], offsets_[expert + 1] - offsets_[expert]);
  }

  // Of 50 tokens, with one on each side that is out of range.
  Numbers tokens() {
    std::vector<std::int32_t> drawn(rows());
    for (std::int32_t& token : drawn) token = static_cast<std::int32_t>(random_() % 52) - 1;
    return {drawn, device()};
  }

  // In every plan, `grouped_linear` gives these bits.
  void expect(const ConstView& expected, const Operand& x, const Operand& weight,
              GroupedOptions options = {}) const {
    const Numbers starts = offsets();
    for_each_grouped_plan([&] {
      Tensor out = poisoned(expected.shape, expected.dtype, device());
      const auto bytes = grouped_linear_workspace_bytes(out, x, weight, starts.view(), options);
      Tensor memory = poisoned({bytes}, DType::kFloat8E4M3, device());
      options.workspace = {static_cast<std::byte*>(memory.view().data), std::size_t(bytes)};
      grouped_linear(out, x, weight, starts.view(), {}, options);
      EXPECT_TRUE(same_bits(out, expected));
    });
  }

  static void for_each_grouped_plan(const std::function<void()>& check) {
#ifdef SAMEBITS_WITH_CUDA
    std::size_t index = 0;
    std::size_t count = 1;
    std::string described;
    gpu::override_grouped_plans([&](const std::vector<gpu::GroupedPlan>& plans) {
      count = plans.size();
      const gpu::GroupedPlan& plan = plans.at(index);
      described = formatted("{} x {}", plan.tile_rows, plan.gemm.width);
      return plan;
    });
    for (; index < count && !HasFailure(); ++index) check();
    gpu::override_grouped_plans(nullptr);
    EXPECT_FALSE(HasFailure()) << "the last plan was: " << described;
#else
    check();
#endif
  }

 private:
  std::mt19937 random_{1};
  std::vector<std::int32_t> offsets_;
};

TEST_P(Experts, RowHasTheBitsOfLinearInEveryPlan) {
  for (const DType dtype : kFloats) {
    for (const auto& [n, k] : {std::pair{328, 328}, {8, 24}, {13, 35}}) {
      const Tensor all = random({50, k}, dtype, Values::kSpecial);
      const Tensor bias = random({experts(), n}, dtype);
      const Tensor by_rows = random({experts(), n, k}, dtype);
      const Tensor by_columns = random({experts(), k, n}, dtype);
      const Numbers chosen = tokens();
      Tensor x({rows(), k}, dtype, device());
      gather_rows(x, all, chosen.view(), {});
      for (const ConstView& weight : {by_rows.view(), by_columns.view().transpose(1, 2)}) {
        SCOPED_TRACE(
            formatted("{} n={} strides {}", to_string(dtype), n, to_string(weight.strides)));
        Tensor expected = zeros({rows(), n}, dtype);
        for (std::int64_t e = 0; e < experts(); ++e) {
          linear(rows_of(expected.view(), e), rows_of(x.view(), e), item(weight, e), {},
                 {.bias = item(bias.view(), e)});
        }
        expect(expected, ConstView(x), weight, {.bias = bias});
        expect(expected, all.view(), weight, {.bias = bias, .tokens = chosen.view()});
      }
    }
  }
}

TEST_P(Experts, FusedGateHasTheBitsOfSiluMulInEveryPlan) {
  for (const DType dtype : {kBf16, DType::kFloat16}) {
    for (const std::int64_t features : {296, 8, 6}) {
      const Tensor all = random({50, 328}, dtype);
      const Tensor weight = random({experts(), 2 * features, 328}, dtype);
      const Numbers chosen = tokens();
      Tensor x({rows(), 328}, dtype, device());
      gather_rows(x, all, chosen.view(), {});
      Tensor both = zeros({rows(), 2 * features}, dtype);
      for (std::int64_t e = 0; e < experts(); ++e) {
        linear(rows_of(both.view(), e), rows_of(x.view(), e), item(weight.view(), e), {});
      }
      Tensor expected({rows(), features}, dtype, device());
      silu_mul(expected, both, {});
      expect(expected, ConstView(x), weight.view(), {.gate = Activation::kSiluMul});
      expect(expected, all.view(), weight.view(),
             {.tokens = chosen.view(), .gate = Activation::kSiluMul});
    }
  }
}

TEST_P(Experts, Fp8RowHasTheBitsOfLinearInEveryPlan) {
  for (const auto& [n, k] : {std::pair{264, 512}, {136, 656}, {13, 131}}) {
    const Tensor all = random({50, k}, kBf16);
    auto weight = QuantizedTensor::blank({experts(), n, k}, Scheme::kBlock, device());
    quantize(weight.view(), random({experts(), n, k}, kBf16), {});
    const Numbers chosen = tokens();
    Tensor plain({rows(), k}, kBf16, device());
    gather_rows(plain, all, chosen.view(), {});
    auto x = QuantizedTensor::blank({rows(), k}, Scheme::kGroup, device());
    quantize(x.view(), plain, {});
    const ConstQuantizedView w = weight.view();
    Tensor expected = zeros({rows(), n}, kBf16);
    for (std::int64_t e = 0; e < experts(); ++e) {
      linear(rows_of(expected.view(), e), rows_of(x.view(), e),
             {item(w.data, e), item(w.scale, e), Scheme::kBlock}, {});
    }
    expect(expected, ConstQuantizedView(x.view()), w);
    expect(expected, all.view(), w, {.tokens = chosen.view()});
  }
}

TEST_P(Experts, WeightGradientHasTheBitsOfMatmulInEveryPlan) {
  for (const DType dtype : kFloats) {
    for (const auto& [n, k] : {std::pair{264, 328}, {8, 24}, {13, 35}}) {
      // A neighbour's NaN must not reach an expert.
      const Tensor gradient = random({rows(), n}, dtype, Values::kSpecial);
      const Tensor x = random({rows(), k}, dtype, Values::kSpecial);
      Tensor expected({experts(), n, k}, dtype, device());
      for (std::int64_t e = 0; e < experts(); ++e) {
        matmul(item(expected.view(), e), rows_of(gradient.view(), e).transpose(0, 1),
               rows_of(x.view(), e), {});
      }
      for_each_grouped_plan([&] {
        Tensor out = poisoned({experts(), n, k}, dtype, device());
        grouped_weight_gradient(out, gradient, x, offsets().view(), {});
        EXPECT_TRUE(same_bits(out, expected));
      });
    }
  }
}

SAMEBITS_RUN_ON(Experts, both_devices());

TEST(ExpertArguments, AreRefusedByName) {
  Tensor x({4, 8}, kBf16);
  Tensor out({4, 8}, kBf16);
  const Tensor weight({2, 8, 8}, kBf16);
  const auto multiply = [&](const std::vector<std::int32_t>& offsets,
                            const GroupedOptions& options) {
    return [&, offsets, options] {
      grouped_linear(out, ConstView(x), weight.view(), Numbers(offsets, {}).view(), {}, options);
    };
  };
  const Numbers tokens({0, 1, 2, 3}, {});
  EXPECT_TRUE(refuses(multiply({0, 3, 2}, {}), "offsets[2] is 2; expected 3 to 4"));
  EXPECT_TRUE(refuses(multiply({0, 4}, {}), "offsets has shape [2]; expected [3]"));
  EXPECT_TRUE(refuses(multiply({0, 2, 4}, {.gate = Activation::kRelu2}), "a gated activation"));
  EXPECT_TRUE(refuses(multiply({0, 2, 4}, {.tokens = tokens.view()}), "the workspace has 0 bytes"));
}

#ifdef SAMEBITS_WITH_CUDA
TEST(GroupedPlans, HaveAStageForEachProducerAndFitInSharedMemory) {
  gpu::Gpu h100;
  h100.major = 9;
  h100.multiprocessors = 132;
  h100.shared_memory = 227 << 10;
  h100.resident_clusters = {0, 132, 66};
  for (const auto& [format, major] : {std::pair{Format::kPlain, gpu::Major::kK},
                                      {Format::kPlain, gpu::Major::kN},
                                      {Format::kPlain, gpu::Major::kMN},
                                      {Format::kFp8, gpu::Major::kK}}) {
    GroupedProblem p;
    p.groups = {{}, 128, 4096};
    p.cuts_k = major == gpu::Major::kMN;
    p.whole.m = p.whole.n = p.whole.k = 4096;
    p.whole.out.dtype = kBf16;
    p.whole.format = format;
    p.whole.scales_each_chain = format == Format::kFp8;
    const auto plans = gpu::grouped_plans(h100, p, major);
    EXPECT_GE(plans.size(), 2);
    for (const gpu::GroupedPlan& plan : plans) {
      const gpu::SharedLayout layout = gpu::shared_layout(gpu::as_tiled(p, plan), plan.gemm);
      EXPECT_GE(layout.stages, gpu::kProducers);
      EXPECT_EQ(layout.x_rows, plan.tile_rows);
      EXPECT_LE(gpu::shared_bytes(layout, plan.gemm), h100.shared_memory);
    }
  }
}
#endif

}  // namespace
}  // namespace samebits::test
