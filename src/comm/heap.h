#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "comm/board.h"
#include "comm/port.h"
#include "core/backend.h"
#include "samebits/group.h"

namespace samebits {

// One rank's hold on a group's symmetric heap and its board.
class Heap {
 public:
  // Every rank calls this. If a step fails on one, all throw.
  Heap(std::string_view op, int rank, int world_size, const Rendezvous& rendezvous,
       const GroupOptions& options, Backend& (*backend_for)(Device));
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  // None of this rank's kernels may be running.
  ~Heap();

  const HeapHandle& handle() const { return handle_; }
  Port& port() const { return *port_; }
  const Board& board() const { return *board_; }

  // The ranks that have this one's process and GPU, itself included; none on the CPU.
  Board::Ranks companions() const { return companions_; }
  // Whether any two ranks are threads of one process on GPUs, be those the same or not.
  bool has_gpu_threads() const { return has_gpu_threads_; }
  bool spans_processes() const { return elsewhere_.any(); }

  // The next of the room for tensors.
  Tensor take(const Dims& shape, DType dtype);

 private:
  void join(std::string_view op, int rank, int world_size, const Rendezvous& rendezvous,
            const GroupOptions& options, Backend& (*backend_for)(Device));
  void answer_challenges() const;
  void check_answers(std::uint32_t challenge) const;
  void leave();

  Device device_;
  Backend* backend_ = nullptr;
  std::unique_ptr<Port> port_;
  std::optional<Board> board_;
  std::vector<std::shared_ptr<Block>> blocks_;
  HeapHandle handle_;
  Board::Ranks elsewhere_;
  Board::Ranks companions_;
  bool has_gpu_threads_ = false;
  std::int64_t taken_ = 0;
};

}  // namespace samebits
