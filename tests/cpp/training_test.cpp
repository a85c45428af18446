// What the Python tests cannot see: the edges of the sums, and the checks of raw memory.
#include <cmath>

#include "cpp/ranks.h"

namespace samebits::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
using Words = std::vector<std::int64_t>;

Tensor words_on(const Words& words, Device device, Stream stream = {}) {
  return Tensor::copy_of({words.data(), DType::kFloat32, Device::cpu(), {std::ssize(words), 2}},
                         device, stream);
}

std::span<std::int64_t> span_of(Tensor& words) {
  return {static_cast<std::int64_t*>(words.view().data), words.bytes().size() / 8};
}

Words words_of(const Tensor& words, Stream stream = {}) {
  Tensor host = Tensor::copy_of(words, Device::cpu(), stream);
  return {span_of(host).begin(), span_of(host).end()};
}

class Training : public OnTarget {};
SAMEBITS_RUN_ON(Training, both_devices());

// Sums that start an odd number of words in are not aligned, which is another kernel's case.
TEST_P(Training, ProductsAreRoundedMatmulsAndTouchNothingElse) {
  constexpr std::int64_t kRows = 400;
  constexpr std::int64_t kBefore = 7;
  // One sequence is empty, two reach past the rows, and the last group has nothing.
  const std::vector<std::int32_t> starts = {-5, 300, 301, 3, 100, 390, 0, 9, 400};
  const std::vector<std::int32_t> ends = {300, 300, 302, 68, 292, 1000, 0, 2, 500};
  const Numbers firsts(starts, device());
  const Numbers lasts(ends, device());
  const auto spans = [](const Numbers& all) {
    return IndexView{all.view().data, device(), {3, 3}};
  };
  std::mt19937 random(0);
  for (const auto [n, k, margin] : {std::array{264, 136, 2}, {8, 24, 2}, {72, 8, 1}, {5, 3, 2}}) {
    for (const DType dtype : {kBf16, DType::kFloat16}) {
      const Tensor gradient = random_tensor(random, {kRows, n}, dtype);
      const Tensor x = random_tensor(random, {kRows, k}, dtype);
      Words expected(margin + 3 * n * k + 1, kBefore);
      Tensor memory = words_on(expected, device());
      Tensor overflow = words_on({0}, device());
      add_products(
          {span_of(memory).data() + margin, span_of(overflow).data(), device(), {3, n, k}, -30},
          upload(gradient), upload(x), spans(firsts), spans(lasts), {});

      for (int i = 0; i < 6; ++i) {
        const std::int64_t first = std::max(starts[i], 0);
        const std::int64_t length = std::min<std::int64_t>(ends[i], kRows) - first;
        Tensor term({n, k}, DType::kFloat32);
        scalar::matmul(term, gradient.view().narrow(0, first, length).transpose(0, 1),
                       x.view().narrow(0, first, length));
        std::int64_t place = margin + i / 3 * n * k;
        for (const float value : floats_of(term)) expected[place++] += std::llrint(value * 0x1p30F);
      }
      EXPECT_TRUE(words_of(memory) == expected) << n << " x " << k;
      EXPECT_EQ(words_of(overflow), Words{0});
    }
  }
}

TEST_P(Training, IntegersAddOverRanksAndWrap) {
  const SeveralChannels channels;
  for (const std::int64_t count : {0, 1, 7, 100'003}) {
    const auto term = [](int rank, std::int64_t i) -> std::uint64_t {
      return (i + 1) * 0x9E3779B97F4A7C15U << rank;
    };
    const auto body = [&](Group& group) {
      Words own(count);
      for (std::int64_t i = 0; i < count; ++i) own[i] = std::int64_t(term(group.rank(), i));
      Words expected(rows_per_rank(count, 3));
      Tensor x = words_on(own, device(), group.stream());
      Tensor out = words_on(Words(expected.size(), -1), device(), group.stream());
      group.reduce_scatter_integers(span_of(out), span_of(x), group.stream());
      std::int64_t i = group.rank() * std::ssize(expected);
      for (std::int64_t& sum : expected) {
        if (i < count) sum = std::int64_t(term(0, i) + term(1, i) + term(2, i));
        ++i;
      }
      EXPECT_TRUE(words_of(out, group.stream()) == expected) << count;
      group.barrier();
    };
    join(body, 3, {.device = device(), .heap_size = 1 << 18});
  }
}

TEST(TrainingArguments, AreChecked) {
  Words words(7);
  const ExactSums sums{words.data(), &words[6], Device::cpu(), {1, 2, 3}};
  std::mt19937 random(0);
  const Tensor gradient = random_tensor(random, {4, 2}, kBf16);
  Tensor x = random_tensor(random, {4, 3}, kBf16);
  const IndexView span{words.data(), Device::cpu(), {1, 1}};
  const auto with = [&](auto change) {
    return [&, change] {
      ExactSums changed = sums;
      change(changed);
      add_products(changed, gradient, x, span, span, {});
    };
  };
  EXPECT_TRUE(refuses(with([](auto& s) { s.shape = {1, 3, 2}; }), "expected [1, 2, 3]"));
  EXPECT_TRUE(refuses(with([](auto& s) { s.overflow = nullptr; }), "no place for their overflow"));
  EXPECT_TRUE(refuses(with([](auto& s) { s.unit_exponent = 1; }), "expected -100 to 0"));
  EXPECT_TRUE(refuses(with([](auto& s) { s.data = nullptr; }), "no data"));

  const Tensor same = random_tensor(random, {4, 3}, kBf16);
  Tensor mean({4, 3}, DType::kFloat32);
  Tensor square({4, 3}, DType::kFloat32);
  Tensor master({4, 3}, DType::kFloat32);
  EXPECT_TRUE(refuses([&] { adamw(x, same, {mean, square}, {}); }, "give a master"));
  EXPECT_TRUE(refuses([&] { adamw(x, same, {mean, mean, master}, {}); }, "overlaps mean_square"));
  EXPECT_TRUE(refuses([&] { adamw(x, same, {mean, square, master}, {}, {.step = 0}); }, "step=0"));
  EXPECT_TRUE(
      refuses([&] { adamw(x, same, {mean, square, master}, {}, {.beta2 = 1}); }, "beta2=1"));
}

}  // namespace
}  // namespace samebits::test
