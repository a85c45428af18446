// A rank that waits must not keep a core from a rank that has work.
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "comm/heap.h"
#include "comm/host_team.h"
#include "cpp/ranks.h"
#include "ops/backends.h"

namespace {
thread_local int yields = 0;
}

// Takes the place of the C library's, which std::this_thread::yield calls.
extern "C" int sched_yield() noexcept {
  ++yields;
  return static_cast<int>(syscall(SYS_sched_yield));
}

namespace samebits::test {
namespace {

// The cores that this thread may run on.
std::vector<int> own_cores() {
  cpu_set_t set;
  EXPECT_EQ(sched_getaffinity(0, sizeof(set), &set), 0);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

void pin_this_thread(int core) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(core, &set);
  EXPECT_EQ(sched_setaffinity(0, sizeof(set), &set), 0);
}

std::int64_t sleeps_of_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// Calls body(heap) on a rank for each of `cores`, which is pinned to that one.
template <class Body>
void on_pinned_ranks(const std::vector<int>& cores, Body body) {
  const int world_size = static_cast<int>(cores.size());
  on_threads(world_size, [&](int rank, const Rendezvous& rendezvous) {
    pin_this_thread(cores[rank]);
    body(Heap("test", rank, world_size, rendezvous, {.heap_size = 1 << 20}, backend_for));
  });
}

TEST(Waiting, RanksAreComparedWithTheCoresOfAllOfThem) {
  const std::vector<int> cores = own_cores();
  if (cores.size() < 2) GTEST_SKIP() << "there is only one core";
  const auto expect = [](bool is_oversubscribed) {
    return [=](const Heap& heap) {
      EXPECT_EQ(heap.handle().layout.is_oversubscribed, is_oversubscribed);
    };
  };
  on_pinned_ranks({cores[0], cores[1]}, expect(false));
  on_pinned_ranks({cores[0], cores[0]}, expect(true));
  on_pinned_ranks({cores[0], cores[1], cores[0]}, expect(true));
}

TEST(Waiting, RankSleepsAndNeverYieldsWhenRanksOutnumberCores) {
  const int core = own_cores().front();
  // Rank 1 comes only once rank 0 has waited long enough to ask if it is interrupted.
  std::atomic<bool> has_waited = false;
  const auto note_the_wait = [&] {
    has_waited = true;
    has_waited.notify_all();
    return false;
  };
  const Tensor x = tensor_of({1.0F}, {1}, DType::kFloat32);
  on_threads(2, [&](int rank, const Rendezvous& rendezvous) {
    pin_this_thread(core);
    Group group(rank, 2, rendezvous, {.heap_size = 1 << 20, .interrupted = note_the_wait});
    Tensor out({2}, DType::kFloat32);
    if (rank == 1) has_waited.wait(false);
    const int yields_before = yields;
    const std::int64_t sleeps_before = sleeps_of_this_thread();
    group.all_gather(out, x, {});
    EXPECT_EQ(yields, yields_before);
    EXPECT_TRUE(rank == 1 || sleeps_of_this_thread() > sleeps_before);
  });
}

// It does not wake by itself for as long as a test could last.
struct SoundSleeper : HostTeam {
  static constexpr std::int64_t kWatchNs = 60'000'000'000;
  using HostTeam::HostTeam;
};

TEST(Waiting, SleepingRankIsWokenByThePeerThatArrives) {
  const std::function<void()> watch = [] { FAIL() << "a rank slept until its next watch"; };
  on_pinned_ranks(std::vector(3, own_cores().front()), [&](const Heap& heap) {
    Channel channel(SoundSleeper(heap.handle(), watch), heap.handle(), 0);
    for (int round = 0; round < 1000 && !HasFailure(); ++round) {
      channel.meet({}, false, 0, [](int, const Post&) {});
    }
  });
}

}  // namespace
}  // namespace samebits::test
