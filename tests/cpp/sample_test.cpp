#include "core/format.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

// What `sample` writes, as words on a device.
struct Drawn {
  Drawn(std::int64_t rows, Device device)
      : integers(poisoned({4 * rows}, DType::kFloat32, device)),
        logprobs(poisoned({rows}, DType::kFloat32, device)) {}

  Samples samples() {
    const auto rows = static_cast<std::size_t>(logprobs.view().count());
    auto* first = static_cast<std::int64_t*>(integers.view().data);
    return {{first, rows}, {static_cast<float*>(logprobs.view().data), rows}, {first + rows, rows}};
  }

  Tensor integers;  // the tokens, and then their ranks
  Tensor logprobs;
};

// Any bits will do for a seed or a position.
IndexView as_integers(const ConstView& words) {
  return {static_cast<const std::int32_t*>(words.data), words.device, words.shape};
}

class Sample : public OnTarget {
 protected:
  std::mt19937 random_;
};

TEST_P(Sample, HasTheBitsOfSorting) {
  constexpr std::int64_t kRows = 3;
  const SampleOptions all_options[] = {
      {}, {.temperature = 0.0}, {.top_p = 0.2}, {0.7, std::int64_t{5}, 0.8, 0.01}};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const std::int64_t width : {1, 37, 4104}) {
      for (const Values values : kAllValues) {
        SCOPED_TRACE(formatted("{} {} {}", to_string(dtype), width, static_cast<int>(values)));
        const Tensor logits = random_tensor(random_, {kRows, width}, dtype, values);
        const Tensor keys = random_tensor(random_, {kRows}, DType::kFloat32);
        const Tensor own_logits = upload(logits);
        const Tensor own_keys = upload(keys);
        for (const SampleOptions& options : all_options) {
          Drawn got(kRows, device());
          Drawn expected(kRows, Device::cpu());
          sample(got.samples(), own_logits, as_integers(own_keys), as_integers(own_keys), {},
                 options);
          scalar::sample(expected.samples(), logits, as_integers(keys), as_integers(keys), options);
          ASSERT_TRUE(same_bits(got.integers, expected.integers));
          ASSERT_TRUE(same_bits(got.logprobs, expected.logprobs));
        }
      }
    }
  }
}

SAMEBITS_RUN_ON(Sample, every_target());

TEST(Sampling, RefusesResultsOfTheWrongLength) {
  const Tensor logits = tensor_of({1, 2, 3, 4}, {2, 2}, DType::kFloat32);
  const Tensor keys = tensor_of({1, 2}, {2}, DType::kFloat32);
  Drawn one(1, Device::cpu());
  EXPECT_TRUE(
      refuses([&] { sample(one.samples(), logits, as_integers(keys), as_integers(keys), {}); },
              "tokens has 1 elements; expected one for each of 2 rows"));
}

}  // namespace
}  // namespace samebits::test
