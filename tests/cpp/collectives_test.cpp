#include <fmt/format.h>

#include <thread>

#include "arith/formats.h"
#include "core/dispatch.h"
#include "cpp/support.h"

namespace samebits::test {
namespace {

// The tree as a recursion: the left part is the largest power of two that leaves something over.
float tree_over(const std::vector<std::vector<float>>& parts, std::size_t first, std::size_t count,
                std::size_t index, DType dtype) {
  if (count == 1) return parts[first][index];
  const std::size_t left = std::bit_floor(count - 1);
  const float sum = tree_over(parts, first, left, index, dtype) +
                    tree_over(parts, first + left, count - left, index, dtype);
  return with_float(dtype, [&]<class T>(T) { return arith::round_to<T>(sum); });
}

class Collectives : public OnTarget {
 protected:
  // Reduce-scatters and gathers random rows, and checks both on every rank.
  static void check_round(Group& group, unsigned seed, const Dims& shape, DType dtype) {
    const int world = group.world_size();
    const std::int64_t rows = rows_per_rank(shape[0], world);
    std::mt19937 random(seed);
    std::vector<std::vector<float>> parts(world);
    for (auto& part : parts)
      part = floats_of(random_tensor(random, shape, dtype, Values::kSpecial));
    std::vector<float> sums(rows * world * shape[1]);
    for (std::size_t i = 0; i < parts[0].size(); ++i)
      sums[i] = tree_over(parts, 0, world, i, dtype);
    const Tensor expected = tensor_of(sums, {rows * world, shape[1]}, dtype);

    const Tensor x = upload(tensor_of(parts[group.rank()], shape, dtype));
    Tensor gathered = poisoned({rows * world, shape[1]}, dtype, device());
    Tensor apart = poisoned({rows, shape[1]}, dtype, device());
    const View own = seed % 2 == 0 ? apart : gathered.view().narrow(0, group.rank() * rows, rows);
    std::this_thread::sleep_for(std::chrono::microseconds((seed * 31 + group.rank() * 97) % 300));
    group.reduce_scatter(own, x, group.stream());
    group.all_gather(gathered, own, group.stream());
    group.synchronize();
    EXPECT_TRUE(same_bits(gathered, expected))
        << fmt::format("rank {} of {}, {}", group.rank(), world, to_string(shape));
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
    launch([](Group& group) { check_round(group, 1, {37, 4001}, DType::kBFloat16); }, 3,
           {.device = device(), .heap_size = heap_size, .timeout = std::chrono::seconds(60)});
  }
}

TEST_P(Collectives, AreExactWhateverTheOrderOfArrival) {
  launch(
      [](Group& group) {
        for (unsigned round = 0; round < 100; ++round) {
          check_round(group, round, {1 + round * 7 % 23, 1 + round * 131 % 200},
                      kFloats[round % 3]);
        }
      },
      4, {.device = device(), .heap_size = 1 << 13, .timeout = std::chrono::seconds(60)});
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
