// A rank that goes wrong must never leave the others hanging, or pass for a result.
#include <atomic>
#include <cmath>
#include <thread>

#include "comm/heap.h"
#include "cpp/ranks.h"
#include "ops/backends.h"
#include "ops/collectives.h"

namespace samebits::test {
namespace {

class Faults : public OnTarget {
 protected:
  static void gather(Group& group, std::int64_t count = 4, std::optional<Stream> stream = {}) {
    Tensor out({count * group.world_size()}, DType::kFloat32, device());
    group.all_gather(out, poisoned({count}, DType::kFloat32, device()),
                     stream.value_or(group.stream()));
    group.synchronize();
  }
};

TEST_P(Faults, ExceptionOfOneRankComesOutOfLaunch) {
  std::atomic<int> told = 0;
  const auto body = [&](Group& group) {
    if (group.rank() == 2) throw std::out_of_range("the cause");
    told += refuses([&] { gather(group); }, "rank 2 has failed") ? 1 : 0;
    gather(group);
  };
  EXPECT_THROW(launch(body, 4, {.device = device()}), std::out_of_range);
  EXPECT_EQ(told, 3);
}

TEST_P(Faults, RankThatReturnsEarlyIsNamed) {
  const auto body = [](Group& group) {
    if (group.rank() != 1) gather(group);
  };
  EXPECT_TRUE(
      refuses([&] { launch(body, 3, {.device = device()}); }, "rank 1 has already returned"));
}

TEST_P(Faults, LateRankIsNamed) {
  std::atomic<bool> given_up = false;
  launch(
      [&](Group& group) {
        if (group.rank() == 1) given_up.wait(false);
        EXPECT_TRUE(refuses([&] { gather(group); }, "rank 1 did not arrive within 0.05 s"));
        given_up = true;
        given_up.notify_all();
      },
      2, {.device = device(), .timeout = std::chrono::milliseconds(50)});
}

TEST_P(Faults, RanksThatDisagreeAllSayHowAndCanGoOn) {
  launch(
      [](Group& group) {
        EXPECT_TRUE(refuses([&] { gather(group, group.rank() == 1 ? 5 : 4); },
                            group.rank() == 1 ? "rank 0 asked for all_gather of fp32 [4]"
                                              : "rank 1 asked for all_gather of fp32 [5]"));
        EXPECT_TRUE(
            refuses([&] { group.rank() == 0 ? group.barrier() : gather(group); }, "for barrier"));
        gather(group);
      },
      3, {.device = device()});
}

TEST_P(Faults, JoinedRanksThatDisagreeCannotGoOn) {
  join(
      [](Group& group) {
        const auto* told = group.rank() == 1 ? "rank 0 asked for all_gather of fp32 [4]"
                                             : "rank 1 asked for all_gather of fp32 [5]";
        EXPECT_TRUE(refuses([&] { gather(group, group.rank() == 1 ? 5 : 4); }, told));
        EXPECT_TRUE(refuses([&] { gather(group); }, told));
        EXPECT_TRUE(refuses([&] { group.synchronize(); }, "cannot be used again"));
      },
      3, {.device = device()});
}

TEST_P(Faults, InterruptedRankIsNamed) {
  std::atomic<int> told = 0;
  on_threads(3, [&](int rank, const Rendezvous& rendezvous) {
    Group group(rank, 3, rendezvous,
                {.device = device(), .interrupted = [&] { return rank == 1; }});
    // The last comes only when the interruption has ended both waits for it. Any sooner, and rank 0
    // could still get a whole result.
    while (rank == 2 && told < 2) std::this_thread::yield();
    EXPECT_TRUE(refuses([&] { gather(group); }, "rank 1 was interrupted"));
    ++told;
  });
}

// Below the host's meeting, which would have caught the absence first.
TEST_P(Faults, KernelThatGivesUpWritesNanAndSaysWhoWasLate) {
  const Tensor x = upload(tensor_of({1, 2, 3, 4}, {4}, DType::kBFloat16));
  std::optional<Heap> heaps[2];
  on_threads(2, [&](int rank, const Rendezvous& rendezvous) {
    const GroupOptions options{device(), 1 << 20, std::chrono::milliseconds(20)};
    heaps[rank].emplace("test", rank, 2, rendezvous, options, backend_for);
  });
  const Heap& heap = *heaps[0];
  for (int again = 0; again < 2; ++again) {
    Tensor out = poisoned({2}, DType::kBFloat16, device());
    Collective call = scattering({}, out, x, 2);
    plan_pieces(call, heap.handle(), heap.port().tuning());
    heap.port().run(heap.handle(), call, {}, [] {});
    EXPECT_TRUE(same_bits(out, tensor_of({NAN, NAN}, {2}, DType::kBFloat16)));
    EXPECT_EQ(heap.handle().status->fault, fault_of(Cause::kLate, 1));
  }
}

TEST_P(Faults, HeapBeyondMemoryIsRefusedOnEveryRank) {
  on_threads(2, [](int rank, const Rendezvous& rendezvous) {
    const GroupOptions options{
        .device = device(), .heap_size = std::int64_t{1} << 50, .holds_tensors = true};
    EXPECT_TRUE(refuses([&] { Group(rank, 2, rendezvous, options); }, "give a smaller heap_size"));
  });
}

TEST_P(Faults, RanksWithDifferentHeapsAreRefused) {
  on_threads(2, [](int rank, const Rendezvous& rendezvous) {
    EXPECT_TRUE(refuses([&] { Group(rank, 2, rendezvous, {device(), 4096 << rank}); },
                        "rank 1 has heap_size=8192, but rank 0 has 4096"));
  });
}

TEST_P(Faults, TensorBeyondMemoryIsRefused) {
  EXPECT_TRUE(
      refuses([] { Tensor({1 << 22, 1 << 22}, DType::kFloat32, device()); }, "out of memory"));
}

SAMEBITS_RUN_ON(Faults, both_devices());

class GpuFaults : public Faults {};

TEST_P(GpuFaults, RanksOnOneStreamAreRefused) {
  const auto body = [](Group& group) { gather(group, 4, Stream{}); };
  EXPECT_TRUE(refuses([&] { launch(body, 2, {.device = device()}); }, "gave the same stream"));
}

SAMEBITS_RUN_ON(GpuFaults, std::vector<std::string>{"cuda"});

}  // namespace
}  // namespace samebits::test
