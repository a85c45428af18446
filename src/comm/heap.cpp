#include "comm/heap.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>

#include "core/fail.h"

namespace samebits {
namespace {

// Enough for a piece from each of 16 ranks of a bf16 row of 7168.
constexpr std::int64_t kUsualOutbox = 256 << 10;
constexpr std::int64_t kLargestOutbox = 4 << 20;
constexpr std::int64_t kAllOutboxes = 64 << 20;
constexpr int kShareOfOutboxes = 4;  // of a heap that holds tensors
constexpr std::int64_t kLargestHeap = std::int64_t{1} << 56;

// What a rank says of itself.
struct Card {
  std::array<char, 32> version{};
  Token program{};  // which a forked child shares
  pid_t process = 0;
  cpu_set_t cores{};
  Device device;
  Port::Site site;
  std::int64_t heap_size = 0;
  bool holds_tensors = false;
  Block::Name board;  // from rank 0

  bool shares_process(const Card& other) const {
    return program == other.program && process == other.process;
  }
  bool shares_gpu(const Card& other) const {
    return device.type == DeviceType::kCuda && site.gpu == other.site.gpu;
  }
};

// Runs a step on every rank, and returns what each made of it.
class Steps {
 public:
  Steps(std::string_view op, int world_size, const Rendezvous& rendezvous)
      : op_(op), world_size_(world_size), rendezvous_(rendezvous) {}

  template <class Step, class Result = std::invoke_result_t<Step>>
  std::vector<Result> run(Step step) const {
    struct Message {
      std::array<char, 256> error{};
      ErrorCode code = ErrorCode::kOther;
      Result result{};
    };
    static_assert(std::is_trivially_copyable_v<Message>);
    std::vector<Message> messages(world_size_ + 1);
    Message& own = messages.back();
    try {
      own.result = step();
    } catch (const std::exception& error) {
      std::string_view(error.what()).copy(own.error.data(), own.error.size() - 1);
      if (const auto* ours = dynamic_cast<const Error*>(&error)) own.code = ours->code();
    }
    rendezvous_(std::as_bytes(std::span(&own, 1)),
                std::as_writable_bytes(std::span(messages).first(world_size_)));
    std::vector<Result> results;
    for (int rank = 0; rank < world_size_; ++rank) {
      auto& [error, code, result] = messages[rank];
      error.back() = '\0';
      if (error[0] != '\0') fail(code, op_, "on rank {}, {}", rank, error.data());
      results.push_back(result);
    }
    return results;
  }

 private:
  std::string_view op_;
  int world_size_;
  const Rendezvous& rendezvous_;
};

template <class Open>
void reach_peer(int peer, ErrorCode code, Open open) {
  try {
    open();
  } catch (const Error& error) {
    throw Error(code, formatted("the heap of rank {} is out of reach: {}", peer, error.what()));
  }
}

// It differs between blocks, and is neither what fresh memory holds nor what a failed read gives.
std::uint32_t challenge_of(const Block::Name& name) { return (name.token[0] & 0x7FFFFFFFU) | 1U; }

void check_alike(std::string_view op, const std::vector<Card>& cards) {
  const Card& first = cards.front();
  for (int rank = 1; rank < std::ssize(cards); ++rank) {
    const Card& card = cards[rank];
    if (card.version != first.version) {
      fail(op, "ranks {} and 0 have different versions of samebits", rank);
    }
    if (card.device.type != first.device.type) {
      fail(op, "rank {} is on {}, but rank 0 on {}; put all on the CPU, or all on GPUs", rank,
           to_string(card.device), to_string(first.device));
    }
    if (card.heap_size != first.heap_size) {
      fail(op, "rank {} has heap_size={}, but rank 0 has {}", rank, card.heap_size,
           first.heap_size);
    }
    if (card.holds_tensors != first.holds_tensors) {
      fail(op, "ranks {} and 0 differ in holds_tensors", rank);
    }
  }
}

// Every core, if the machine has more than a set can name.
cpu_set_t own_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) std::memset(&cores, 0xFF, sizeof(cores));
  return cores;
}

// A launcher may have pinned each rank to a core of its own, so no rank can tell alone.
bool outnumber_cores(const std::vector<Card>& cards) {
  cpu_set_t cores{};
  for (const Card& card : cards) CPU_OR(&cores, &cores, &card.cores);
  return std::ssize(cards) > CPU_COUNT(&cores);
}

HeapLayout plan_layout(std::string_view op, const std::vector<Card>& cards) {
  const Card& first = cards.front();
  const int world_size = static_cast<int>(cards.size());
  const int share = first.holds_tensors ? kShareOfOutboxes : 1;
  const std::int64_t least = 2 * least_outbox_bytes(world_size) * share;
  if (first.heap_size < least) {
    fail(op, "heap_size={} is too small for {} ranks; use at least {}", first.heap_size, world_size,
         least);
  }
  const std::int64_t outboxes = std::min(first.heap_size / share, kAllOutboxes);
  HeapLayout layout{.channels = static_cast<int>(outboxes / 2 / kUsualOutbox),
                    .multiprocessors = first.site.multiprocessors,
                    .is_oversubscribed = outnumber_cores(cards)};
  for (const Card& card : cards) {
    const auto is_beside = [&](const Card& other) { return card.shares_gpu(other); };
    const int sharers = std::max<int>(1, std::ranges::count_if(cards, is_beside));
    layout.sharers = std::max(layout.sharers, sharers);
    layout.multiprocessors =
        std::max(1, std::min(layout.multiprocessors, card.site.multiprocessors / sharers));
    layout.channels = std::max(1, std::min(layout.channels, card.site.most_channels / sharers));
  }
  const std::int64_t room = std::min(outboxes / 2 / layout.channels, kLargestOutbox);
  layout.outbox_bytes = room - room % kUnitBytes;
  if (first.holds_tensors) {
    layout.tensor_bytes =
        std::min(first.heap_size, kLargestHeap) - 2 * layout.channels * layout.outbox_bytes;
  }
  return layout;
}

// CUDA does not let a process free what another still has open. A block whose peers are slow to
// leave is kept until some later group ends.
void free_when_unmapped(std::shared_ptr<Block> block, Board board) {
  struct Kept {
    std::mutex mutex;
    std::vector<std::pair<std::shared_ptr<Block>, Board>> blocks;
  };
  static auto* const kept = new Kept;
  for (int waited_ms = 0; waited_ms < 1000 && !board.have_other_processes_left(); ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const std::lock_guard lock(kept->mutex);
  kept->blocks.emplace_back(std::move(block), std::move(board));
  std::erase_if(kept->blocks,
                [](const auto& entry) { return entry.second.have_other_processes_left(); });
}

}  // namespace

Heap::Heap(std::string_view op, int rank, int world_size, const Rendezvous& rendezvous,
           const GroupOptions& options, Backend& (*backend_for)(Device))
    : device_(options.device), blocks_(world_size) {
  try {
    join(op, rank, world_size, rendezvous, options, backend_for);
  } catch (...) {
    leave();
    throw;
  }
}

Heap::~Heap() { leave(); }

void Heap::join(std::string_view op, int rank, int world_size, const Rendezvous& rendezvous,
                const GroupOptions& options, Backend& (*backend_for)(Device)) {
  const Steps steps(op, world_size, rendezvous);
  std::shared_ptr<Block> new_board;
  const std::vector<Card> cards = steps.run([&] {
    static const Token program = new_token();
    if (!(options.timeout.count() > 0)) {
      throw Error(formatted("timeout={} s; it must be more than 0", options.timeout.count()));
    }
    backend_ = &backend_for(device_);
    port_ = backend_->open_port();
    if (rank == 0) new_board = Board::create();
    Card card{.program = program,
              .process = getpid(),
              .cores = own_cores(),
              .device = device_,
              .site = port_->site(),
              .heap_size = options.heap_size,
              .holds_tensors = options.holds_tensors,
              .board = new_board ? new_board->name() : Block::Name{}};
    version().copy(card.version.data(), card.version.size());
    return card;
  });
  check_alike(op, cards);
  const bool is_gpu = device_.type == DeviceType::kCuda;
  for (int peer = 0; peer < world_size; ++peer) {
    elsewhere_[peer] = !cards[rank].shares_process(cards[peer]);
    companions_[peer] = !elsewhere_[peer] && cards[rank].shares_gpu(cards[peer]);
    for (int other = 0; other < peer; ++other) {
      has_gpu_threads_ |= is_gpu && cards[peer].shares_process(cards[other]);
    }
  }
  // Anything longer would overflow a count of nanoseconds.
  const std::chrono::duration<double> longest = std::chrono::years(10);
  handle_ = {
      .layout = plan_layout(op, cards),
      .rank = rank,
      .world_size = world_size,
      .timeout_ns = static_cast<std::int64_t>(std::min(options.timeout, longest).count() * 1e9),
      .status = &port_->status()};

  const std::vector<Block::Name> names = steps.run([&] {
    reach_peer(0, ErrorCode::kOutOfReach,
               [&] { board_.emplace(cards[0].board, rank, world_size, elsewhere_); });
    auto block = port_->allocate(handle_.layout, elsewhere_.any());
    if (!block) {
      throw Error(
          ErrorCode::kOutOfMemory,
          formatted(
              "out of memory on {}: a heap of {} MiB does not fit in the {} MiB that are free; "
              "give a smaller heap_size",
              to_string(device_), handle_.layout.block_bytes() >> 20,
              backend_->info().free_memory >> 20));
    }
    blocks_[rank] = find_block(block->name().token, [&] { return block; });
    handle_.blocks[rank] = block->data();
    const std::uint32_t challenge = challenge_of(block->name());
    backend_->copy(&handle_.header().challenge, &challenge, sizeof(challenge), port_->stream());
    return block->name();
  });

  steps.run([&] {
    for (int peer = 0; peer < world_size; ++peer) {
      reach_peer(peer, is_gpu ? ErrorCode::kNoPeerAccess : ErrorCode::kOutOfReach, [&] {
        port_->reach(cards[peer].site, !elsewhere_[peer]);
        if (elsewhere_[peer]) {
          blocks_[peer] = port_->open(names[peer]);
          return;
        }
        blocks_[peer] = find_block(names[peer].token,
                                   []() -> std::shared_ptr<Block> { throw Error("it is gone"); });
      });
      handle_.blocks[peer] = blocks_[peer]->data();
    }
    answer_challenges();
    return true;
  });

  steps.run([&] {
    check_answers(challenge_of(names[rank]));
    return true;
  });
}

// Some hosts advertise peer access, and then drop what a kernel writes.
void Heap::answer_challenges() const {
  for (int peer = 0; peer < handle_.world_size; ++peer) {
    BlockHeader& header = handle_.header(peer);
    const ConstView word{&header.challenge, DType::kFloat32, device_, {}};
    backend_->make_contiguous({&header.answers[handle_.rank], word}, port_->stream());
  }
  backend_->synchronize(port_->stream());
}

void Heap::check_answers(std::uint32_t challenge) const {
  BlockHeader header{};
  backend_->copy(&header, &handle_.header(), sizeof(header), port_->stream());
  for (int peer = 0; peer < handle_.world_size; ++peer) {
    if (header.answers[peer] == challenge) continue;
    throw Error(
        ErrorCode::kNoPeerAccess,
        formatted("what rank {} wrote to the heap did not arrive, though it could map it", peer));
  }
}

// Also after a failed join, in which peers may have mapped this rank's block.
void Heap::leave() {
  if (!board_) return;
  std::shared_ptr<Block> own = blocks_[handle_.rank];
  // Before a block goes, since freeing one may wait for a peer's kernel that waits for this rank.
  board_->declare(fault_of(Cause::kLeft, handle_.rank));
  blocks_.clear();
  board_->leave();
  if (own && device_.type == DeviceType::kCuda && spans_processes()) {
    free_when_unmapped(std::move(own), *board_);
  }
}

Tensor Heap::take(const Dims& shape, DType dtype) {
  const HeapLayout& layout = handle_.layout;
  const View view{handle_.blocks[handle_.rank] + layout.tensors_start() + taken_, dtype, device_,
                  shape};
  if (layout.tensor_bytes == 0) fail("empty", "the group was made without holds_tensors");
  if (view.bytes() > layout.tensor_bytes - taken_) {
    fail(
        ErrorCode::kOutOfMemory, "empty",
        "{} {} needs {} bytes, and the heap has {} left of {} for tensors; give a larger heap_size",
        to_string(dtype), to_string(shape), view.bytes(), layout.tensor_bytes - taken_,
        layout.tensor_bytes);
  }
  taken_ = std::min(round_up(taken_ + view.bytes(), kHeapAlignment), layout.tensor_bytes);
  return {view, blocks_[handle_.rank]};
}

}  // namespace samebits
