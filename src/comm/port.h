#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "comm/block.h"
#include "comm/collective.h"
#include "comm/fused_product.h"
#include "samebits/device.h"

namespace samebits {

// What a device does for one rank of one group.
class Port {
 public:
  struct Site {
    Token gpu{};  // which one it is, whatever its index in each process
    int multiprocessors = 1;
    // A channel holds its place while it waits, so those of all ranks here must be no more.
    int most_channels = 1;
  };

  Port() = default;
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  virtual ~Port() = default;

  virtual Site site() const = 0;
  virtual Tuning tuning() const = 0;
  // The host can read and write it while kernels run.
  virtual Status& status() = 0;

  // With zeros up to the outboxes, or null if there is no room.
  virtual std::shared_ptr<Block> allocate(const HeapLayout& layout, bool for_other_processes) = 0;
  // A block of another process.
  virtual std::shared_ptr<Block> open(const Block::Name& name) = 0;
  // Throws if flags cannot be shared with a rank there. If that is of this process, it also lets
  // this device address that rank's block.
  virtual void reach(const Site& other, bool is_in_process) = 0;

  virtual Stream stream() const = 0;
  // A rank's collectives share its flags, so they have to follow one another whatever their
  // streams. `follow` comes before a collective, and says if it is captured in a graph; `lead`
  // comes after it.
  virtual bool follow(Stream stream) = 0;
  virtual void lead(Stream stream) = 0;
  // If it runs on the host, it calls `watch` while it waits.
  virtual void run(const HeapHandle& heap, const Collective& call, Stream stream,
                   const std::function<void()>& watch) = 0;
  // Empty if it is to run as stages. What is returned refers to the arguments.
  virtual std::optional<Fusion> fuse(const HeapHandle& heap,
                                     const SummedProduct& product) const = 0;
  // Whether the collectives so far, and all that is on `stream`, have finished.
  virtual bool is_idle(Stream stream) = 0;
};

}  // namespace samebits
