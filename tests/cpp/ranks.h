// For tests of groups.
#pragma once

#include <thread>

#include "arith/formats.h"
#include "comm/thread_rendezvous.h"
#include "core/dispatch.h"
#include "cpp/support.h"
#include "cpu/port.h"

namespace samebits::test {

// Calls body(rank, rendezvous) on a thread for each rank.
template <class Body>
void on_threads(int world_size, Body body) {
  ThreadRendezvous threads(world_size);
  std::vector<std::jthread> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    ranks.emplace_back([&, rank] {
      const Rendezvous meet = [&](auto own, auto all) { threads.all_gather(rank, own, all); };
      EXPECT_NO_THROW(body(rank, meet));
    });
  }
}

// As `launch`, but as separate programs would: on the CPU, nothing keeps these ranks in step but
// the heap's own flags.
inline void join(const std::function<void(Group&)>& body, int world_size, GroupOptions options) {
  options.timeout = std::min<decltype(options.timeout)>(options.timeout, std::chrono::seconds(60));
  on_threads(world_size, [&](int rank, const Rendezvous& rendezvous) {
    Group group(rank, world_size, rendezvous, options);
    body(group);
  });
}

// Gives the CPU's groups several channels, as a GPU's have.
struct SeveralChannels {
  SeveralChannels() { cpu::force_channels(3); }
  SeveralChannels(const SeveralChannels&) = delete;
  SeveralChannels& operator=(const SeveralChannels&) = delete;
  ~SeveralChannels() { cpu::force_channels(1); }
};

// Every rank's input, and their sum.
class Addends {
 public:
  Addends(unsigned seed, int world_size, const Dims& shape, DType dtype,
          Values values = Values::kSpecial)
      : shape_(shape), dtype_(dtype), parts_(world_size) {
    std::mt19937 random(seed);
    for (auto& part : parts_) part = floats_of(random_tensor(random, shape, dtype, values));
  }

  Tensor of(int rank) const { return tensor_of(parts_[rank], shape_, dtype_); }

  // With rows of zeros up to a multiple of the world.
  Tensor padded_sum(DType accumulate) const {
    const int world_size = static_cast<int>(parts_.size());
    Dims padded = shape_;
    padded[0] = rows_per_rank(shape_[0], world_size) * world_size;
    std::vector<float> sums(element_count(padded));
    for (std::size_t i = 0; i < parts_[0].size(); ++i) sums[i] = tree(0, world_size, i, accumulate);
    return tensor_of(sums, padded, dtype_);
  }

 private:
  // As a recursion: the left part is the largest power of two that leaves something over.
  float tree(std::size_t first, std::size_t count, std::size_t index, DType dtype) const {
    if (count == 1) return parts_[first][index];
    const std::size_t left = std::bit_floor(count - 1);
    const float sum =
        tree(first, left, index, dtype) + tree(first + left, count - left, index, dtype);
    return with_float(dtype, [&]<class T>(T) { return arith::round_to<T>(sum); });
  }

  Dims shape_;
  DType dtype_;
  std::vector<std::vector<float>> parts_;
};

}  // namespace samebits::test
