// Joining, on hosts that no test machine is: with several GPUs, or with peer access that is broken.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "comm/heap.h"
#include "cpp/ranks.h"
#include "cpu/backend.h"

namespace samebits::test {
namespace {

// As much of a GPU as joining needs, in the CPU's memory.
class StandIn final : public Backend {
 public:
  explicit StandIn(bool drops_writes) : drops_writes_(drops_writes) {}

  // The kernels of "cuda:1" write nothing.
  static Backend& with_one_broken(Device device) {
    static StandIn backends[] = {StandIn(false), StandIn(true)};
    return backends[device.index == 1 ? 1 : 0];
  }
  static Backend& working(Device) { return with_one_broken(Device::cuda(0)); }

  void make_contiguous(const CopyProblem& problem, Stream stream) override {
    if (!drops_writes_) cpu::backend().make_contiguous(problem, stream);
  }
  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override {
    cpu::backend().copy(to, from, bytes, stream);
  }
  void training_step(const TrainingStep&, Stream) override { unused(); }

  std::unique_ptr<Port> open_port() override { return cpu::open_port(); }
  void synchronize(Stream) override {}

  DeviceInfo info() override { unused(); }
  void* allocate(std::int64_t) override { unused(); }
  void release(void*) noexcept override {}
  void gemm(const GemmProblem&, Stream) override { unused(); }
  void gemm(const RowProblem&, const GemmProblem&, Stream) override { unused(); }
  GroupedFusions fusions(const GroupedProblem&) override { unused(); }
  void grouped_gemm(const GroupedProblem&, Stream) override { unused(); }
  void expert_step(const ExpertStep&, Stream) override { unused(); }
  void linear_attention_step(const LinearAttentionStep&, Stream) override { unused(); }
  void rows(const RowProblem&, Stream) override { unused(); }
  void sum_parts(const PartsProblem&, Stream) override { unused(); }
  void rope(const RopeProblem&, Stream) override { unused(); }
  void sample(const SampleProblem&, Stream) override { unused(); }
  std::int64_t attention_workspace_bytes(const AttentionProblem&) override { unused(); }
  void attention(const AttentionProblem&, std::byte*, Stream) override { unused(); }
  void clear(void*, std::int64_t, Stream) override { unused(); }
  void score(const ScoreProblem&, Stream) override { unused(); }
  void row_gradients(const RowGradientProblem&, Stream) override { unused(); }
  void embedding_gradient(const EmbeddingGradientProblem&, Stream) override { unused(); }
  std::int64_t attention_gradients_workspace_bytes(const AttentionProblem&) override { unused(); }
  void attention_gradients(const AttentionGradientProblem&, std::byte*, Stream) override {
    unused();
  }

 private:
  [[noreturn]] static void unused() { throw Error("joining does not call this"); }

  bool drops_writes_;
};

GroupOptions on_gpu(int index) { return {.device = Device::cuda(index), .heap_size = 1 << 20}; }

TEST(Join, RankWhoseWritesAreDroppedIsNamedToAll) {
  on_threads(3, [](int rank, const Rendezvous& rendezvous) {
    try {
      const Heap heap("Group", rank, 3, rendezvous, on_gpu(rank), StandIn::with_one_broken);
      ADD_FAILURE() << "it joined";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kNoPeerAccess);
      EXPECT_TRUE(refuses([] { throw; }, "what rank 1 wrote to the heap did not arrive"));
    }
  });
}

TEST(Join, ThreadsOnDifferentGpusMeetOnTheHost) {
  on_threads(2, [](int rank, const Rendezvous& rendezvous) {
    EXPECT_TRUE(
        Heap("Group", rank, 2, rendezvous, on_gpu(rank), StandIn::working).has_gpu_threads());
    EXPECT_FALSE(Heap("Group", rank, 2, rendezvous, {}, StandIn::working).has_gpu_threads());
  });
}

// Two processes, each of which writes to one pipe and reads the other.
struct Pipes {
  Pipes() {
    for (auto& ends : of) EXPECT_EQ(pipe(ends), 0);
  }
  Pipes(const Pipes&) = delete;
  Pipes& operator=(const Pipes&) = delete;
  ~Pipes() {
    for (const auto& ends : of) std::ranges::for_each(ends, close);
  }

  void trade(int rank, std::span<const std::byte> own, std::span<std::byte> all) const {
    std::ranges::copy(own, all.begin() + rank * std::ssize(own));
    std::ignore = write(of[rank][1], own.data(), own.size());
    std::ignore = read(of[1 - rank][0], &all[(1 - rank) * own.size()], own.size());
  }

  int of[2][2] = {};
};

TEST(Join, FailedJoinKeepsItsBlockWhileAPeerMapsIt) {
  const Pipes pipes;
  const pid_t child = fork();
  const int rank = child == 0 ? 1 : 0;
  int meetings = 0;
  std::weak_ptr<Block> own_block;
  const auto rendezvous = [&](std::span<const std::byte> own, std::span<std::byte> all) {
    pipes.trade(rank, own, all);
    if (++meetings == 2) {  // its message ends with the block's name
      Block::Name name;
      std::memcpy(&name, own.last(sizeof(name)).data(), sizeof(name));
      own_block = find_block(name.token, [] { return nullptr; });
    }
    if (meetings < 3) return;
    // Each has now mapped the other's block.
    while (rank == 1) pause();
    throw Error("the rendezvous broke");
  };
  EXPECT_TRUE(refuses([&] { Heap("Group", rank, 2, rendezvous, on_gpu(rank), StandIn::working); },
                      "the rendezvous broke"));
  if (rank == 1) _exit(1);
  EXPECT_FALSE(own_block.expired());
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace samebits::test
