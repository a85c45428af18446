#include "cpp/ranks.h"

#include "core/format.h"

namespace samebits::test {
namespace {

class Collectives : public OnTarget {
 protected:
  // Checks all three collectives on every rank. The seed also chooses which are in place.
  static void check_round(Group& group, unsigned seed, const Dims& shape, DType dtype) {
    const int world = group.world_size();
    const std::int64_t rows = rows_per_rank(shape[0], world);
    const ReduceOptions options{seed % 5 == 0 ? DType::kFloat32 : dtype};
    const Addends addends(seed, world, shape, dtype);
    const Tensor expected = addends.padded_sum(*options.accumulate);

    Tensor x = upload(addends.of(group.rank()));
    Tensor gathered = poisoned({rows * world, shape[1]}, dtype, device());
    Tensor apart = poisoned({rows, shape[1]}, dtype, device());
    Tensor reduced = poisoned(shape, dtype, device());
    const View own = seed % 2 == 0 ? apart : gathered.view().narrow(0, group.rank() * rows, rows);
    const View all = seed % 4 < 2 ? reduced : x;
    group.reduce_scatter(own, x, group.stream(), options);
    group.all_gather(gathered, own, group.stream());
    group.all_reduce(all, x, group.stream(), options);
    group.synchronize();
    SCOPED_TRACE(formatted("rank {} of {}, seed {}", group.rank(), world, seed));
    EXPECT_TRUE(same_bits(gathered, expected));
    EXPECT_TRUE(same_bits(all, expected.view().narrow(0, 0, shape[0])));
  }
};

TEST_P(Collectives, FollowTheTreeOnAnyWorldAndPadWithZeros) {
  for (const int world : {1, 2, 3, 4, 7, 8, 16}) {
    launch(
        [](Group& group) {
          unsigned seed = 0;
          for (const Dims& shape : {Dims{1, 1}, {0, 128}, {5, 0}, {5, 3}, {16, 64}, {19, 77}}) {
            for (const DType dtype : kFloats) check_round(group, ++seed, shape, dtype);
          }
        },
        world, {.device = device(), .timeout = std::chrono::seconds(60)});
  }
}

TEST_P(Collectives, AreTheSameForAMessageLargerThanTheHeap) {
  for (const std::int64_t heap_size : {1 << 12, 1 << 16, 1 << 28}) {
    launch([](Group& group) { check_round(group, 1, {37, 10001}, DType::kBFloat16); }, 3,
           {.device = device(), .heap_size = heap_size, .timeout = std::chrono::seconds(60)});
  }
}

TEST_P(Collectives, ScatterIntoTheirOwnRowsOfTheInput) {
  for (const std::int64_t width : {3, 8000}) {
    const Addends addends(1, 3, {6, width}, DType::kFloat16);
    const Tensor expected = addends.padded_sum(DType::kFloat16);
    join(
        [&](Group& group) {
          const std::int64_t first = std::int64_t{2} * group.rank();
          Tensor x = upload(addends.of(group.rank()));
          group.reduce_scatter(x.view().narrow(0, first, 2), x, group.stream());
          group.synchronize();
          EXPECT_TRUE(same_bits(x.view().narrow(0, first, 2), expected.view().narrow(0, first, 2)));
        },
        3, {.device = device(), .heap_size = 1 << 15});
  }
}

TEST_P(Collectives, PartsThatCameAnotherWayFollowTheSameTree) {
  for (const int count : {1, 2, 7, 16, 37}) {
    for (const DType dtype : kFloats) {
      const Addends addends(count, count, {count, 131}, dtype);
      Tensor parts({count, count * 131}, dtype, device());
      for (int i = 0; i < count; ++i) {
        const Tensor part = addends.of(i);
        copy(parts.view().narrow(0, i, 1), {part.view().data, dtype, {}, {1, count * 131}}, {});
      }
      for (const DType accumulate : {dtype, DType::kFloat32}) {
        Tensor out = poisoned({count, 131}, dtype, device());
        sum_parts({out.view().data, dtype, device(), {count * 131}}, parts, {}, {accumulate});
        EXPECT_TRUE(same_bits(out, addends.padded_sum(accumulate))) << count << " parts";
      }
    }
  }
}

TEST_P(Collectives, OrderDoesNotFollowTheRank) {
  launch(
      [](Group& group) {
        const std::array values = {0x1p24F, 1.0F, -0x1p24F, 1.0F};
        const Tensor x =
            upload(tensor_of(std::vector(4, values[group.rank()]), {4}, DType::kFloat32));
        Tensor out({1}, DType::kFloat32, device());
        group.reduce_scatter(out, x, group.stream());
        group.synchronize();
        EXPECT_EQ(floats_of(out)[0], 1.0F);
      },
      4, {.device = device()});
}

TEST_P(Collectives, GatherMovesBytesOfAnyLengthUnchanged) {
  launch(
      [](Group& group) {
        const std::string all =
            "\xFF\x80"
            "abcdefghijklm";
        const ConstView expected{all.data(), DType::kFloat8E4M3, Device::cpu(), {15}};
        const Tensor x = upload(expected.narrow(0, group.rank() * std::int64_t{5}, 5));
        Tensor out({15}, DType::kFloat8E4M3, device());
        group.all_gather(out, x, group.stream());
        group.synchronize();
        EXPECT_TRUE(same_bits(out, expected));
      },
      3, {.device = device()});
}

SAMEBITS_RUN_ON(Collectives, every_target());

}  // namespace
}  // namespace samebits::test
