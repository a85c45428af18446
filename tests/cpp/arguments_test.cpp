#include "cpp/support.h"

namespace samebits::test {
namespace {

Tensor bf16(const Dims& shape) { return poisoned(shape, DType::kBFloat16); }

TEST(Arguments, LinearNamesWhatIsWrong) {
  Tensor out = bf16({2, 3});
  const Tensor x = bf16({2, 12});
  const Tensor w = bf16({3, 12});
  EXPECT_TRUE(refuses([&] { linear(out, x, bf16({3, 11}), {}); },
                      "linear: x has shape [2, 12] and weight has shape [3, 11]"));
  EXPECT_TRUE(refuses([&] { linear(out, x, Tensor({3, 12}, DType::kFloat16), {}); },
                      "linear: weight is fp16; expected bf16"));
  EXPECT_TRUE(
      refuses([&] { linear(bf16({3, 2}), x, w, {}); }, "out has shape [3, 2]; expected [2, 3]"));
  EXPECT_TRUE(
      refuses([&] { linear(out, x, w, {}, {.bias = x.view()}); }, "bias has shape [2, 12]"));
  EXPECT_TRUE(refuses([&] { linear(out, x, w, {}, {.shards = 5}); },
                      "shards=5 does not divide K=12; use 3, 4 or 6"));
  EXPECT_TRUE(refuses([&] { linear(out, x, w, {}, {.shards = 0}); }, "shards=0; use 1 to 4096"));
  EXPECT_TRUE(refuses([&] { linear(out, bf16({}), w, {}); }, "x is a scalar"));

  ConstView elsewhere = w;
  elsewhere.device = Device::cuda(1);
  EXPECT_TRUE(refuses([&] { linear(out, x, elsewhere, {}); }, "weight is on cuda:1"));
}

TEST(Arguments, MalformedViewsAreRefused) {
  Tensor x = bf16({4, 4});
  Tensor out = bf16({4, 4});
  const auto with = [&](auto change) {
    return [&, change] {
      View view = out;
      change(view);
      linear(view, x, x, {});
    };
  };
  EXPECT_TRUE(refuses(with([](View& v) { v.data = nullptr; }), "no data"));
  EXPECT_TRUE(refuses(with([](View& v) { v.data = static_cast<char*>(v.data) + 1; }), "address"));
  EXPECT_TRUE(refuses(with([](View& v) { v.strides = {4}; }), "strides [4]"));
  EXPECT_TRUE(refuses(with([](View& v) { v.strides = {-4, 1}; }), "strides [-4, 1]"));
  EXPECT_TRUE(refuses(with([](View& v) { v.strides = {0, 1}; }), "share one address"));
  EXPECT_TRUE(refuses(with([&](View& v) { v = x; }), "an output overlaps x"));
  EXPECT_TRUE(refuses([&] { x.view().narrow(0, 3, 2); }, "do not fit"));
  EXPECT_TRUE(refuses([&] { x.view().narrow(2, 0, 1); }, "[4, 4] has no dimension 2"));
  EXPECT_TRUE(refuses([] { bf16({-1, 2}); }, "negative size"));
  EXPECT_TRUE(refuses([] { bf16({INT64_MAX, 2}); }, "more elements than any memory holds"));
}

TEST(Arguments, WorldMustKeepTheOrderOfTheSum) {
  EXPECT_EQ(shards_per_rank(1536, 8, 4), 2);
  EXPECT_EQ(shards_per_rank(1536, 6, 3), 2);
  EXPECT_EQ(shards_per_rank(1536, 12, 1), 12);
  EXPECT_TRUE(refuses([] { shards_per_rank(1536, 12, 4); },
                      "shards=12 over 4 ranks leaves 3 on each, which changes the order of the "
                      "sum; use 4, 8 or 16"));
  EXPECT_TRUE(refuses([] { shards_per_rank(1536, 8, 3); }, "use 3, 6 or 12"));
  EXPECT_TRUE(refuses([] { shards_per_rank(1024, 8, 3); }, "no number of shards fits"));
}

TEST(Arguments, RowOperationsNameWhatIsWrong) {
  Tensor x = bf16({2, 4});
  Tensor data({2, 4}, DType::kFloat8E4M3);
  EXPECT_TRUE(refuses([&] { rms_norm(x, x, {}, {.eps = -1}); }, "rms_norm: eps=-1"));
  EXPECT_TRUE(refuses([&] { rms_norm(x, x, {}, {.weight = bf16({5}).view()}); }, "expected [4]"));
  EXPECT_TRUE(refuses([&] { rms_norm(data, data, {}); }, "x is e4m3; expected bf16, fp16 or fp32"));
  EXPECT_TRUE(refuses([&] { quantize({data, Tensor({2}, DType::kFloat32)}, x, {}); },
                      "quantize: scale has shape [2]; expected [2, 1]"));
}

TEST(Arguments, QuantizedProductsNameWhatIsWrong) {
  Tensor x = bf16({2, 128});
  Tensor out = bf16({2, 8});
  auto w = QuantizedTensor::blank({8, 128}, Scheme::kMxfp8);
  alignas(16) std::byte memory[600];
  const auto with = [&](std::span<std::byte> workspace) {
    linear(out, x, w.view(), {}, {.workspace = workspace});
  };
  EXPECT_TRUE(refuses([&] { with({}); }, "the workspace has 0 bytes; these operands need 512"));
  EXPECT_TRUE(refuses([&] { with({memory + 2, 512}); }, "not a multiple of 16"));
  EXPECT_TRUE(refuses([&] { with({static_cast<std::byte*>(x.view().data), 512}); },
                      "overlaps the workspace"));
  w.scheme = Scheme::kGroup;
  EXPECT_TRUE(refuses([&] { with(memory); }, "weight's scale is e8m0; expected fp32"));
  w.scheme = static_cast<Scheme>(9);
  w.scale = Tensor({8, 1}, DType::kFloat32);
  EXPECT_TRUE(refuses([&] { with(memory); }, "scheme 9 is unknown"));
  EXPECT_TRUE(refuses([&] { scalar::convert(Tensor({2, 8}, DType::kFloat8E8M0), out); },
                      "e8m0 is for scales only"));
}

TEST(Arguments, GroupsNameWhatIsWrong) {
  const auto nothing = [](Group&) {};
  EXPECT_TRUE(refuses([&] { launch(nothing, 17); }, "world_size=17; use 1 to 16"));
  EXPECT_TRUE(refuses([&] { launch(nothing, 4, {.heap_size = 100}); }, "use at least 768"));
  EXPECT_TRUE(refuses([&] { launch(nothing, 2, {.timeout = {}}); }, "timeout=0"));
  EXPECT_TRUE(refuses([&] { launch(nothing, 2, {.device = Device::cuda(99)}); }, "cuda:99: no"));
  launch(
      [](Group& group) {
        Tensor x = bf16({5, 4});
        EXPECT_TRUE(refuses([&] { group.reduce_scatter(bf16({2, 4}), x, {}); }, "expected [3, 4]"));
        EXPECT_TRUE(refuses([&] { group.all_gather(bf16({8, 5}), x.view().transpose(0, 1), {}); },
                            "must be contiguous"));
      },
      2);
}

}  // namespace
}  // namespace samebits::test
