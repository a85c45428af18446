// A product over ranks, against one rank's `linear` on the same device.
#include <cmath>
#include <deque>

#include "core/format.h"
#include "cpp/ranks.h"
#include "cpu/backend.h"

#ifdef SAMEBITS_WITH_CUDA
#include "cuda/fused/peer_plan.h"
#endif

namespace samebits::test {
namespace {

using enum Scheme;

struct Case {
  Dims x;
  std::int64_t n;
  int world_size;
  std::int64_t shards;
  std::optional<Scheme> x_scheme = std::nullopt;
  std::optional<Scheme> w_scheme = std::nullopt;
  DType dtype = DType::kBFloat16;
  DType out = dtype;
};

// On a device, and quantized whole if it has a scheme.
struct Factor {
  Factor(const Tensor& values, std::optional<Scheme> scheme, Device device)
      : plain(Tensor::copy_of(values, device)) {
    if (!scheme) return;
    quantized = QuantizedTensor::blank(values.view().shape, *scheme, device);
    quantize(quantized->view(), plain, {});
  }

  Operand slice(int rank, int world_size) const {
    const int dim = plain.view().rank() - 1;
    const std::int64_t k = plain.view().shape[dim] / world_size;
    if (quantized) return quantized->view().narrow(dim, rank * k, k);
    return plain.view().narrow(dim, rank * k, k);
  }

  Tensor plain;
  std::optional<QuantizedTensor> quantized;
};

// Calls `check` with the usual choice, and on a GPU again for every `step`th plan of one kernel.
void for_each_peer_plan([[maybe_unused]] Device device, [[maybe_unused]] std::size_t step,
                        const std::function<void()>& check) {
  check();
#ifdef SAMEBITS_WITH_CUDA
  thread_local std::size_t index;
  thread_local std::size_t count;
  thread_local gpu::GemmPlan plan;
  if (device.type != DeviceType::kCuda || step == 0) return;
  gpu::override_peer_plans([](const std::vector<gpu::PeerPlan>& plans) {
    count = plans.size();
    return count == 0 ? std::nullopt : std::optional(plan = plans.at(index).plan);
  });
  for (index = 0, count = 1; index < count; index += step) {
    const bool had_failed = testing::Test::HasFailure();
    check();
    EXPECT_EQ(testing::Test::HasFailure(), had_failed) << formatted(
        "width {}, {} consumers, cluster {} x {}, split {}, swapped {}, {} tiles a round",
        plan.width, plan.consumers, plan.cluster_m, plan.cluster_n, plan.split, plan.swapped,
        plan.tiles_per_round);
  }
  gpu::override_peer_plans(nullptr);
  EXPECT_GT(count, 0) << "no one kernel can run it";
#endif
}

class ParallelLinear : public OnTarget {
 protected:
  // A `step` of 0 is for what no one kernel takes.
  void check(const Case& c, std::size_t step = 1, GroupOptions options = {}) {
    const Factor x(random_tensor(random_, c.x, c.dtype), c.x_scheme, device());
    const Factor w(random_tensor(random_, {c.n, c.x[-1]}, c.dtype), c.w_scheme, device());
    const Tensor bias =
        upload(random_tensor(random_, {c.n}, random_() % 2 ? c.out : DType::kFloat32));
    const Tensor expected = alone(c, x, w, bias);
    const std::int64_t own = expected.view().shape[0] / c.world_size;
    options.device = device();
    const auto body = [&](Group& group) {
      SCOPED_TRACE(formatted("{} x {} to {}, {} shards, rank {} of {}", to_string(c.x), c.n,
                             to_string(c.out), c.shards, group.rank(), c.world_size));
      const Operand left = x.slice(group.rank(), c.world_size);
      const Operand right = w.slice(group.rank(), c.world_size);
      // More than the stages or one kernel could want.
      Tensor workspace({4 * (element_count(c.x) + expected.view().count()) + (1 << 16)},
                       DType::kFloat8E4M3, device());
      const ParallelLinearOptions with{bias.view(), workspace.bytes()};
      for (const bool scatters : {true, false}) {
        const ConstView rows = scatters ? expected.view().narrow(0, group.rank() * own, own)
                                        : expected.view().narrow(0, 0, c.x[0]);
        const Tensor poison = poisoned(rows.shape, c.out, device());
        Tensor out(rows.shape, c.out, device());
        for_each_peer_plan(device(), step, [&] {
          copy(out, poison, group.stream());
          const auto run = scatters ? &Group::linear_reduce_scatter : &Group::linear_all_reduce;
          (group.*run)(out, left, right, c.shards, group.stream(), with);
          group.synchronize();
          EXPECT_TRUE(same_bits(out, rows)) << (scatters ? "scattered" : "to all");
        });
      }
    };
    join(body, c.world_size, options);
  }

  // With rows of zeros up to a multiple of the world.
  static Tensor alone(const Case& c, const Factor& x, const Factor& w, const ConstView& bias) {
    Dims shape = c.x;
    shape[-1] = c.n;
    shape[0] = rows_per_rank(shape[0], c.world_size) * c.world_size;
    Tensor all = upload(tensor_of(std::vector<float>(element_count(shape)), shape, c.out));
    const View out = all.view().narrow(0, 0, c.x[0]);
    Tensor workspace({4 * element_count(c.x) + (1 << 16)}, DType::kFloat8E4M3, device());
    const LinearOptions options{bias, c.shards, workspace.bytes()};
    if (x.quantized) {
      linear(out, x.quantized->view(), w.quantized->view(), {}, options);
    } else if (w.quantized) {
      linear(out, x.plain, w.quantized->view(), {}, options);
    } else {
      linear(out, x.plain, w.plain, {}, options);
    }
    return Tensor::copy_of(all, Device::cpu());
  }

  std::mt19937 random_{7};
};

TEST_P(ParallelLinear, EveryWorldGivesTheBitsOfOneRank) {
  for (const auto& [world_size, shards] : {std::pair(2, 8), {4, 8}, {8, 8}, {3, 6}, {16, 16}}) {
    for (const std::int64_t m : {1, 19}) check({{m, 384}, 72, world_size, shards}, 3);
  }
  check({{19, 384}, 72, 1, 8}, 0);
}

TEST_P(ParallelLinear, TakesEveryTypeAndScheme) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const DType out : {dtype, DType::kFloat32}) {
      check({{13, 512}, 40, 2, 4, {}, {}, dtype, out}, 2);
      check({{13, 512}, 40, 2, 4, kToken, kToken, dtype, out}, 2);
      check({{13, 512}, 40, 2, 4, {}, kBlock, dtype, out}, 2);
      check({{13, 512}, 40, 2, 4, {}, kMxfp8, dtype, out}, 2);
    }
  }
  check({{5, 3, 256}, 40, 2, 2, kMxfp8, kMxfp8}, 2);
  check({{5, 3, 256}, 40, 4, 4, kStatic, kTensor}, 2);
}

TEST_P(ParallelLinear, RunsInStagesWhatNoOneKernelTakes) {
  check({{7, 60}, 13, 4, 4}, 0);
  check({{7, 64}, 16, 2, 4, {}, {}, DType::kFloat32}, 0);
  check({{3, 5, 256}, 16, 2, 2, kBlock, kBlock}, 0);
  for (const Dims& x : {Dims{0, 64}, {5, 0}}) check({x, 16, 2, 2}, 0);
  check({{5, 64}, 0, 2, 2}, 0);
}

// A dense tensor on the CPU, in one of five layouts. Only the first and third suit TMA.
Placed in_layout(const ConstView& source, int layout, Device device) {
  Dims strides = contiguous_strides(source.shape);
  if (source.rank() == 0) return place(source, strides, layout % 2, device);
  const std::int64_t width = source.shape[-1];
  const std::int64_t padded = layout == 2 ? width + 16 : width + 1;
  for (int dim = 0; layout > 1 && dim + 1 < source.rank(); ++dim)
    strides[dim] = strides[dim] / width * padded;
  if (layout == 4) {
    for (std::int64_t dim = 0, stride = 2; dim < source.rank(); stride *= source.shape[dim++])
      strides[dim] = stride;
  }
  return place(source, strides, layout == 1 ? 1 : 0, device);
}

TEST_P(ParallelLinear, RanksMayDifferInStridesAndAlignment) {
  for (const Case& c :
       {Case{{37, 512}, 200, 2, 4}, Case{{3, 5, 512}, 40, 2, 2}, Case{{37, 290}, 200, 2, 2},
        Case{{300, 512}, 72, 2, 4, kToken, kToken}, Case{{3, 5, 512}, 40, 2, 2, kGroup, kToken},
        Case{{13, 512}, 136, 2, 2, {}, kBlock}, Case{{70, 512}, 264, 2, 2, {}, kMxfp8}}) {
    const Factor x(random_tensor(random_, c.x, c.dtype), c.x_scheme, Device::cpu());
    const Factor w(random_tensor(random_, {c.n, c.x[-1]}, c.dtype), c.w_scheme, Device::cpu());
    const Tensor bias = random_tensor(random_, {c.n}, c.out);
    const Tensor expected = alone(c, Factor(x.plain, c.x_scheme, device()),
                                  Factor(w.plain, c.w_scheme, device()), upload(bias));
    const std::int64_t own = expected.view().shape[0] / c.world_size;
    const auto body = [&](Group& group) {
      // Rank 0 has all dense. Rank 1 has one tensor, or all, in another layout.
      for (int trial = 0; trial < 4 * 7; ++trial) {
        std::deque<Placed> kept;
        const auto put = [&](int tensor, const ConstView& view) -> ConstView {
          Tensor dense(view.shape, view.dtype);
          cpu::backend().make_contiguous({dense.view().data, view}, {});
          const bool differs = group.rank() == 1 && (trial % 7 == tensor || trial % 7 == 6);
          const int layout = tensor == 5 ? 1 : 1 + trial / 7;  // an output is contiguous
          return kept.emplace_back(in_layout(dense, differs ? layout : 0, device())).view;
        };
        const auto operand = [&](int tensor, const Factor& factor) -> Operand {
          const Operand slice = factor.slice(group.rank(), c.world_size);
          const auto* q = std::get_if<ConstQuantizedView>(&slice);
          if (q == nullptr) return put(tensor, std::get<ConstView>(slice));
          return ConstQuantizedView{put(tensor, q->data), put(tensor + 1, q->scale), q->scheme};
        };
        const Operand left = operand(0, x);
        const Operand right = operand(2, w);
        ParallelLinearOptions with{.bias = put(4, bias)};
        const bool scatters = trial % 2 == 0;
        const ConstView rows = scatters ? expected.view().narrow(0, group.rank() * own, own)
                                        : expected.view().narrow(0, 0, c.x[0]);
        put(5, poisoned(rows.shape, c.out));
        const View out = kept.back().view;
        const auto bytes = scatters ? &Group::linear_reduce_scatter_workspace_bytes
                                    : &Group::linear_all_reduce_workspace_bytes;
        Tensor workspace({(group.*bytes)(out, left, right, c.shards, with)}, DType::kFloat8E4M3,
                         device());
        with.workspace = workspace.bytes();
        const auto run = scatters ? &Group::linear_reduce_scatter : &Group::linear_all_reduce;
        (group.*run)(out, left, right, c.shards, group.stream(), with);
        group.synchronize();
        EXPECT_TRUE(same_bits(out, rows)) << to_string(c.x) << ", trial " << trial;
      }
    };
    join(body, c.world_size, {.device = device()});
  }
}

TEST_P(ParallelLinear, RanksThatAreAllUnalignedNeedNoWorkspaceToAllReduce) {
  const Tensor ones = tensor_of(std::vector(16 * 64, 1.0F), {16, 64}, DType::kBFloat16);
  const Placed x = in_layout(ones, 1, device());
  const auto body = [&](Group& group) {
    Tensor out({16, 16}, DType::kBFloat16, device());
    group.linear_all_reduce(out, x.view, x.view, 2, group.stream());
    group.synchronize();
    EXPECT_EQ(floats_of(out), std::vector(16 * 16, 128.0F));
  };
  launch(body, 2, {.device = device()});
}

TEST_P(ParallelLinear, TakesMoreRowsThanTheHeapHolds) {
  for (const std::int64_t m : {9, 61}) {
    check({{m, 512}, 64, 4, 4}, 0, {.heap_size = 1 << 10});
    check({{m, 512}, 64, 4, 4, kToken, kToken}, 0, {.heap_size = 1 << 12});
    check({{m, 512}, 64, 2, 4, {}, kMxfp8}, 0, {.heap_size = 1 << 11});
  }
}

TEST_P(ParallelLinear, WorkspaceIsBoundedByTheHeap) {
  static constexpr std::int64_t kHeap = 1 << 20;
  const auto body = [](Group& group) {
    // Only their addresses are looked at.
    const auto at = [](std::uintptr_t terabytes, const Dims& shape) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return View{reinterpret_cast<void*>(terabytes << 40), DType::kBFloat16, device(), shape};
    };
    const std::int64_t bytes = group.linear_reduce_scatter_workspace_bytes(
        at(1, {1 << 20, 1000}), at(2, {1 << 21, 64}), at(3, {1000, 64}), 2);
    EXPECT_GT(bytes, 0);
    EXPECT_LE(bytes, kHeap);
  };
  launch(body, 2, {.device = device(), .heap_size = kHeap});
}

TEST_P(ParallelLinear, RanksWithOtherShardsAreTold) {
  const Tensor x = poisoned({4, 64}, DType::kBFloat16, device());
  const auto body = [&](Group& group) {
    Tensor out({4, 4}, DType::kBFloat16, device());
    const auto call = [&](std::int64_t shards) {
      group.linear_all_reduce(out, x.view(), x.view(), shards, group.stream());
    };
    EXPECT_TRUE(refuses([&] { call(6); }, "use 2, 4 or 8"));
    EXPECT_TRUE(refuses([&] { call(2 << group.rank()); }, "but with other shards"));
  };
  launch(body, 2, {.device = device()});
}

SAMEBITS_RUN_ON(ParallelLinear, both_devices());

class GpuParallelLinear : public ParallelLinear {};

// Several rounds for each block, and ranks whose rows end inside tiles.
TEST_P(GpuParallelLinear, EveryPlanGivesTheSameBits) {
  check({{1001, 512}, 1544, 4, 8}, 2);
  check({{333, 1024}, 520, 2, 8});
  check({{1001, 1024}, 1544, 4, 4}, 3);  // shards so long that `linear` would stagger its consumers
  check({{515, 384}, 776, 3, 3, kToken, kToken}, 3);
  check({{515, 512}, 776, 2, 2, kBlock, kBlock}, 3);
  check({{515, 512}, 776, 4, 4, {}, kMxfp8}, 2);
  check({{1030, 256}, 264, 8, 8, {}, {}, DType::kFloat16}, 5);
}

SAMEBITS_RUN_ON(GpuParallelLinear, std::vector<std::string>{"cuda"});

#ifdef SAMEBITS_WITH_CUDA
// No test can give each of eight ranks a GPU, but their plans need none.
TEST(PeerPlans, RanksOnDifferentHoppersAgreeAndSpareTheLink) {
  HeapHandle heap;
  heap.world_size = 8;
  heap.layout = {.channels = 128, .multiprocessors = 132, .outbox_bytes = 256 << 10};
  gpu::Gpu gpus[2];
  for (int i = 0; i < 2; ++i) {
    gpus[i].index = i;
    gpus[i].major = 9;
    gpus[i].multiprocessors = 132;
    gpus[i].shared_memory = 227 << 10;
    gpus[i].memory_bytes_per_second = i == 0 ? 3.35e12 : 4.8e12;
    gpus[i].resident_clusters = {0, 132, 66, 0, 30 + 2 * i};
  }
  for (const std::int64_t m : {1, 16, 512, 8191}) {
    constexpr DType kType = DType::kBFloat16;
    SummedProduct product;
    product.gemm.m = m;
    product.gemm.n = 8192;
    product.gemm.k = 1024;
    product.gemm.x = product.gemm.w = {nullptr, kType, 1024, 1};
    product.gemm.out = {nullptr, kType, 8192, 1};
    product.rows_per_rank = rows_per_rank(m, 8);
    product.has_all = true;
    product.out = {nullptr, kType, Device::cuda(), {m, 8192}};
    const auto first = gpu::fuse(gpus[0], heap, product);
    const auto second = gpu::fuse(gpus[1], heap, product);
    ASSERT_TRUE(first && second);
    EXPECT_EQ(first->signature, second->signature);
    EXPECT_EQ(first->scatters, m >= 512) << m << " rows";
  }
}
#endif

}  // namespace
}  // namespace samebits::test
