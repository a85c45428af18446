#include <algorithm>
#include <array>
#include <numeric>

#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

// Integers on a device.
class Numbers {
 public:
  Numbers(const std::vector<std::int32_t>& values, const Dims& shape, Device device)
      : words_(Tensor::copy_of({values.data(), DType::kFloat32, Device::cpu(), shape}, device)) {}

  operator IndexView() const {
    const ConstView view = words_;
    return {static_cast<const std::int32_t*>(view.data), view.device, view.shape};
  }

 private:
  Tensor words_;
};

using Index = std::optional<IndexView> AttentionOptions::*;

struct IndexArgument {
  Index option;
  std::vector<std::int32_t> values;
  Dims shape;
};

class Attention : public OnTarget {
 protected:
  void expect_scalar_bits(const Dims& q_shape, const Dims& k_shape, DType dtype, Values values,
                          const std::vector<IndexArgument>& indices = {}, bool causal = true) {
    SCOPED_TRACE(formatted("q {}, k {}, values {}", to_string(q_shape), to_string(k_shape),
                           static_cast<int>(values)));
    const Tensor q = random_tensor(random_, q_shape, dtype);
    const Tensor k = random_tensor(random_, k_shape, dtype);
    const Tensor v = random_tensor(random_, k_shape, dtype, values);
    std::vector<Numbers> kept;
    const auto options_on = [&](Device where) {
      AttentionOptions options{.causal = causal};
      for (const IndexArgument& index : indices) {
        options.*index.option = kept.emplace_back(index.values, index.shape, where);
      }
      return options;
    };
    const Tensor gradient = random_tensor(random_, q_shape, dtype);
    const Dims of_lse = q_shape.size() == 3 ? Dims{q_shape[0], q_shape[1]}
                                            : Dims{q_shape[0], q_shape[2], q_shape[1]};
    // The result, its lse, and the three gradients.
    const auto blanks_on = [&](Device where) {
      return std::array{poisoned(q_shape, dtype, where), poisoned(of_lse, DType::kFloat32, where),
                        poisoned(q_shape, dtype, where), poisoned(k_shape, dtype, where),
                        poisoned(k_shape, dtype, where)};
    };
    auto expected = blanks_on(Device::cpu());
    scalar::attention(expected[0], expected[1], q, k, v, options_on(Device::cpu()));
    scalar::attention_backward({expected[2], expected[3], expected[4]}, gradient,
                               {q, k, v, expected[0], expected[1]}, options_on(Device::cpu()));

    const Tensor inputs[] = {upload(q), upload(k), upload(v), upload(gradient)};
    auto got = blanks_on(device());
    const AttentionPass pass{inputs[0], inputs[1], inputs[2], got[0], got[1]};
    AttentionOptions options = options_on(device());
    const std::int64_t bytes = std::max(attention_workspace_bytes(pass.q, pass.k, pass.v, options),
                                        attention_backward_workspace_bytes(pass, options));
    Tensor workspace = poisoned({bytes}, DType::kFloat8E4M3, device());
    options.workspace = {static_cast<std::byte*>(workspace.view().data),
                         static_cast<std::size_t>(bytes)};
    attention(got[0], pass.q, pass.k, pass.v, {}, options);
    EXPECT_TRUE(same_bits(got[0], expected[0]));
    attention(got[0], got[1], pass.q, pass.k, pass.v, {}, options);
    attention_backward({got[2], got[3], got[4]}, inputs[3], pass, {}, options);
    for (std::size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(same_bits(got[i], expected[i])) << i;
  }

  std::vector<std::int32_t> shuffled(int count) {
    std::vector<std::int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  std::mt19937 random_{8};
};

TEST_P(Attention, EqualsTheScalarArithmetic) {
  for (const Values values : kAllValues) {
    expect_scalar_bits({1, 2, 2, 128}, {1, 1, 641, 128}, DType::kBFloat16, values);
    expect_scalar_bits({1, 3, 45, 64}, {1, 1, 20, 64}, DType::kFloat16, values);
  }
}

TEST_P(Attention, EveryLayoutEqualsTheScalarArithmetic) {
  using Options = AttentionOptions;
  constexpr DType kType = DType::kBFloat16;
  constexpr Values kValues = Values::kOrdinary;
  const IndexArgument starts{&Options::key_start, {0, 16, 7}, {3}};
  const IndexArgument ends{&Options::key_end, {530, 16, 140}, {3}};
  const IndexArgument queries{&Options::cu_seqlens_q, {0, 1, 3, 5}, {4}};
  expect_scalar_bits({3, 2, 2, 64}, {3, 2, 544, 64}, kType, kValues, {starts, ends}, false);
  expect_scalar_bits({6, 2, 64}, {700, 1, 64}, kType, kValues,
                     {queries, {&Options::cu_seqlens_k, {0, 520, 520, 700}, {4}}});
  expect_scalar_bits({5, 2, 64}, {102, 16, 1, 64}, kType, kValues,
                     {queries, starts, ends, {&Options::block_table, shuffled(102), {3, 34}}});
  expect_scalar_bits({1, 2, 4, 64}, {1, 1, 300, 64}, kType, Values::kSpecial,
                     {{&Options::key_order, shuffled(300), {1, 300}},
                      {&Options::keys_seen, {290, 0, 3, 129}, {1, 4}}});
  expect_scalar_bits({5, 2, 64}, {700, 1, 64}, kType, kValues,
                     {queries,
                      {&Options::cu_seqlens_k, {0, 520, 530, 700}, {4}},
                      {&Options::keys_seen, {515, 0, 10, 170, 3}, {1, 5}}});
}

TEST_P(Attention, BackwardRefusesAGradientWithGapsOrWithoutMemoryOfItsOwn) {
  const Dims shape{1, 2, 3, 64};
  const Tensor x = upload(random_tensor(random_, shape, DType::kBFloat16));
  const Tensor lse({1, 3, 2}, DType::kFloat32, device());
  Tensor memory({3, 2, 4, 64}, DType::kBFloat16, device());
  const auto part = [&](int i) {
    return View{memory.view().narrow(0, i, 1).data, DType::kBFloat16, device(), shape};
  };
  const auto backward = [&](const View& of_k) {
    return [&, of_k] { attention_backward({part(0), of_k, part(2)}, x, {x, x, x, x, lse}, {}); };
  };
  EXPECT_TRUE(refuses(backward(memory.view().narrow(0, 1, 1).narrow(2, 0, 3)), "of_k has strides"));
  EXPECT_TRUE(refuses(backward(part(0)), "an output overlaps"));
}

TEST_P(Attention, RopeEqualsTheScalarArithmetic) {
  const std::vector<std::int32_t> positions{0, 1, -7, 4095, 131071, 2147483647};
  for (const DType dtype : kFloats) {
    for (const std::int64_t dim : {2, 14, 128, 140}) {
      const Tensor q = random_tensor(random_, {2, 3, 5, dim}, dtype, Values::kSpecial);
      const Tensor k = random_tensor(random_, {2, 3, 2, dim}, dtype, Values::kWide);
      const Tensor frequencies = random_tensor(random_, {dim / 2}, DType::kFloat32);
      Tensor expected[] = {Tensor(q.view().shape, dtype), Tensor(k.view().shape, dtype)};
      scalar::rope(expected[0], expected[1], q, k, Numbers(positions, {2, 3}, Device::cpu()),
                   frequencies, {.factor = 1.25});
      Tensor q_out = poisoned(q.view().shape, dtype, device());
      Tensor k_out = poisoned(k.view().shape, dtype, device());
      rope(q_out, k_out, upload(q), upload(k), Numbers(positions, {2, 3}, device()),
           upload(frequencies), {}, {.factor = 1.25});
      EXPECT_TRUE(same_bits(q_out, expected[0]));
      EXPECT_TRUE(same_bits(k_out, expected[1]));
    }
  }
}

SAMEBITS_RUN_ON(Attention, every_target());

class AttentionArguments : public OnTarget {};

TEST_P(AttentionArguments, AreRefusedByName) {
  Tensor q({1, 2, 1, 64}, DType::kFloat16, device());
  Tensor out({1, 2, 1, 64}, DType::kFloat16, device());
  const Tensor k({1, 1, 2000, 64}, DType::kFloat16, device());
  const Numbers many({2001}, {1, 1}, device());
  EXPECT_TRUE(refuses([&] { attention(q, q, k, k, {}); }, "overlaps q"));
  EXPECT_TRUE(refuses([&] { attention(out, q, k, k, {}, {.scale = -1}); }, "scale=-1"));
  EXPECT_TRUE(
      refuses([&] { attention(out, q, k, k, {}, {.block_table = many, .key_order = many}); },
              "neither packed nor paged"));
  EXPECT_TRUE(refuses([&] { attention(out, q, k, k, {}, {.keys_seen = many}); },
                      device() == Device::cpu() ? "keys_seen is 2001" : "workspace has 0"));
  const Tensor frequencies({32}, DType::kFloat32, device());
  EXPECT_TRUE(refuses([&] { rope(out, out, q, q, many, frequencies, {}); },
                      "positions has shape [1, 1]; expected [1, 2]"));
}

SAMEBITS_RUN_ON(AttentionArguments, both_devices());

}  // namespace
}  // namespace samebits::test
