#include "cpu/port.h"

#include <algorithm>
#include <atomic>

#include "arith/formats.h"
#include "comm/host_team.h"
#include "comm/shared_memory.h"
#include "cpu/host.h"
#include "cpu/kernels.h"

namespace samebits::cpu {
namespace {

std::atomic<int> channel_count = 1;

std::uint64_t note_of(const Collective& call) {
  std::uint64_t note = call.lent_at;
  for (const float scale : std::span(call.scales, call.scale_count)) {
    note = std::max<std::uint64_t>(note, arith::to_bits(scale));
  }
  return note;
}

class CpuPort final : public Port {
 public:
  Site site() const override { return {.most_channels = channel_count}; }

  // A piece from each rank stays in a core's own cache until it is read.
  Tuning tuning() const override {
    return {.least_piece = 4 << 10,
            .piece = 128 << 10,
            .piece_of_rows = 128 << 10,
            .one_shot_bytes = 64 << 10,
            .lending_bytes = 64 << 10};
  }

  Status& status() override { return status_; }

  std::shared_ptr<Block> allocate(const HeapLayout& layout, bool) override {
    if (!has_room_for(layout.block_bytes())) return nullptr;
    return std::make_shared<SharedMemory>(layout.block_bytes());
  }

  std::shared_ptr<Block> open(const Block::Name& name) override {
    return std::make_shared<SharedMemory>(name);
  }

  void reach(const Site&, bool) override {}
  Stream stream() const override { return {}; }
  bool follow(Stream) override { return false; }
  void lead(Stream) override {}
  bool is_idle(Stream) override { return true; }

  // A product is so much slower than its sum here that there is nothing to hide.
  std::optional<Fusion> fuse(const HeapHandle&, const SummedProduct&) const override {
    return std::nullopt;
  }

  void run(const HeapHandle& heap, const Collective& call, Stream,
           const std::function<void()>& watch) override {
    const HostTeam team(heap, watch);
    const int channels = channels_for(call, heap.layout);
    for (int channel = 0; channel < channels; ++channel) {
      Exchange(team, heap, call, channel, channels).run(note_of(call), combine);
    }
  }

 private:
  Status status_;
};

}  // namespace

std::unique_ptr<Port> open_port() { return std::make_unique<CpuPort>(); }

void force_channels(int channels) { channel_count = channels; }

}  // namespace samebits::cpu
