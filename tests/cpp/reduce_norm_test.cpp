// reduce_scatter_norm against the scalar arithmetic of its stages.
#include "cpp/ranks.h"

#include "core/format.h"

namespace samebits::test {
namespace {

struct Case {
  // With the options that the seed draws.
  Case(unsigned seed, const Dims& shape, int world_size)
      : random(seed),
        shape(shape),
        dtype(kFloats[random() % 3]),
        accumulate(random() % 4 == 0 ? DType::kFloat32 : dtype),
        scheme(seed % 7 == 6 ? std::nullopt : std::optional(kSchemes[seed % 7])),
        gathers(random() % 2 == 0),
        addends(seed, world_size, shape, dtype, seed % 5 == 0 ? Values::kWide : Values::kOrdinary),
        total(addends.padded_sum(accumulate)),
        normalized(total.view().shape, dtype) {
    if (random() % 4 != 0) weight = random_tensor(random, {shape[-1]}, kFloats[random() % 3]);
    if (random() % 2 == 0) residual = random_tensor(random, total.view().shape, dtype);
    const NormOptions norm{weight ? std::optional<ConstView>(*weight) : std::nullopt};
    if (!residual) scalar::rms_norm(normalized, total, norm);
    if (residual) scalar::add_rms_norm(normalized, total, total, *residual, norm);
    name = formatted("seed {}: {} {} on {} ranks, {}{}{}", seed, to_string(dtype), to_string(shape),
                     world_size, scheme ? to_string(*scheme) : "plain",
                     residual ? ", residual" : "", gathers ? ", gathered" : "");
  }

  std::mt19937 random;
  Dims shape;
  DType dtype;
  DType accumulate;
  std::optional<Scheme> scheme;
  bool gathers;
  Addends addends;
  std::optional<Tensor> weight;
  // These have all ranks' rows, padding included.
  std::optional<Tensor> residual;
  Tensor total;
  Tensor normalized;
  std::string name;
};

class ReduceNorm : public OnTarget {
 protected:
  static void check(Group& group, const Case& c, const ConstView& x) {
    SCOPED_TRACE(formatted("{}; rank {}", c.name, group.rank()));
    const std::int64_t rows = rows_per_rank(c.shape[0], group.world_size());
    const auto own = [&](const ConstView& all) { return all.narrow(0, group.rank() * rows, rows); };
    const ConstView expected =
        c.gathers ? c.normalized.view().narrow(0, 0, c.shape[0]) : own(c.normalized);

    const std::int64_t bytes = group.reduce_scatter_norm_workspace_bytes(x, c.scheme, c.gathers);
    Tensor workspace = poisoned({bytes}, DType::kFloat8E4M3, device());
    ReduceNormOptions options{.gather = c.gathers, .accumulate = c.accumulate};
    options.workspace = workspace.bytes();
    std::optional<Tensor> weight;
    std::optional<Tensor> total;
    if (c.weight) options.weight = weight.emplace(upload(*c.weight));
    if (c.residual) options.residual = options.total = total.emplace(upload(own(*c.residual)));

    if (c.scheme) {
      QuantizedTensor out = QuantizedTensor::blank(expected.shape, *c.scheme, device());
      group.reduce_scatter_norm(out.view(), x, group.stream(), options);
      group.synchronize();
      EXPECT_TRUE(same_bits(out, QuantizedTensor::of(expected, *c.scheme)));
    } else {
      Tensor out = poisoned(expected.shape, c.dtype, device());
      group.reduce_scatter_norm(out, x, group.stream(), options);
      group.synchronize();
      EXPECT_TRUE(same_bits(out, expected));
    }
    EXPECT_TRUE(!total || same_bits(*total, own(c.total)));
  }

  // Each shape with each scheme, and with none.
  static void check_all(int world_size, std::initializer_list<Dims> shapes, GroupOptions options) {
    std::vector<Case> cases;
    for (const Dims& shape : shapes) {
      for (int i = 0; i < 7; ++i) {
        cases.emplace_back(static_cast<unsigned>(cases.size()) + 100 * world_size, shape,
                           world_size);
      }
    }
    options.device = device();
    const SeveralChannels channels;
    join(
        [&](Group& group) {
          for (const Case& c : cases) {
            Tensor x = options.holds_tensors ? group.empty(c.shape, c.dtype)
                                             : Tensor(c.shape, c.dtype, device());
            copy(x, c.addends.of(group.rank()), group.stream());
            check(group, c, x);
          }
        },
        world_size, options);
  }
};

TEST_P(ReduceNorm, EqualsItsStagesOnAnyWorld) {
  for (const int world_size : {1, 2, 3, 4, 8, 13}) {
    check_all(world_size, {{1, 8}, {5, 77}, {19, 264}, {3, 2, 128}, {0, 128}, {4, 0}}, {});
  }
}

TEST_P(ReduceNorm, EqualsItsStagesForWideAndManyRows) {
  check_all(3, {{4, 7168}, {2, 16384}, {2, 16392}, {300, 256}}, {});
}

TEST_P(ReduceNorm, IsTheSameWhateverTheHeapHolds) {
  for (const std::int64_t heap_size : {1 << 10, 1 << 14, 1 << 16}) {
    check_all(2, {{21, 512}}, {.heap_size = heap_size});
  }
}

TEST_P(ReduceNorm, ReadsInputsInTheHeapWhereTheyLie) {
  const std::int64_t rows = device().type == DeviceType::kCpu ? 33 : 515;
  check_all(2, {{rows, 1024}}, {.heap_size = 1 << 26, .holds_tensors = true});
}

TEST_P(ReduceNorm, GathersAScaleForEachRank) {
  for (const std::int64_t width : {77, 256}) {
    const Addends addends(1, 3, {8, width}, DType::kFloat16, Values::kOrdinary);
    Tensor normalized = addends.padded_sum(DType::kFloat16);
    scalar::rms_norm(normalized, normalized);
    QuantizedTensor expected{Tensor({9, width}, DType::kFloat8E4M3), Tensor({3}, DType::kFloat32),
                             Scheme::kTensor};
    for (std::int64_t rank = 0; rank < 3; ++rank) {
      scalar::quantize({expected.data.view().narrow(0, 3 * rank, 3),
                        expected.scale.view().narrow(0, rank, 1), Scheme::kTensor},
                       normalized.view().narrow(0, 3 * rank, 3));
    }
    join(
        [&](Group& group) {
          const Tensor x = upload(addends.of(group.rank()));
          QuantizedTensor out{poisoned({8, width}, DType::kFloat8E4M3, device()),
                              poisoned({3}, DType::kFloat32, device()), Scheme::kTensor};
          Tensor workspace({1 << 14}, DType::kFloat8E4M3, device());
          group.reduce_scatter_norm(out.view(), x, group.stream(),
                                    {.gather = true, .workspace = workspace.bytes()});
          group.synchronize();
          EXPECT_TRUE(same_bits(out.data, expected.data.view().narrow(0, 0, 8)));
          EXPECT_TRUE(same_bits(out.scale, expected.scale));
        },
        3, {.device = device()});
  }
}

SAMEBITS_RUN_ON(ReduceNorm, both_devices());

}  // namespace
}  // namespace samebits::test
