#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "comm/heap.h"
#include "comm/member.h"
#include "comm/rendezvous.h"
#include "core/fail.h"
#include "ops/backends.h"
#include "samebits/group.h"

namespace samebits {

void launch(const std::function<void(Group&)>& body, int world_size, const GroupOptions& options) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    fail("launch", "world_size={}; use 1 to {}", world_size, kMaxWorldSize);
  }
  if (!(options.timeout.count() > 0)) {
    fail("launch", "timeout={} s; it must be more than 0", options.timeout.count());
  }
  // Anything longer would overflow a clock's deadline.
  const std::chrono::duration<double> longest = std::chrono::years(10);
  const auto timeout =
      std::chrono::duration_cast<std::chrono::nanoseconds>(std::min(options.timeout, longest));

  Backend& backend = backend_for(options.device);
  const LocalHeap heap(backend, world_size, options.heap_size);
  ThreadRendezvous rendezvous(world_size, timeout);

  std::atomic_flag failed;
  std::exception_ptr first_error;
  // The cause is kept before the group is closed, so it comes ahead of the errors that it causes.
  const auto give_up = [&](int rank) {
    if (!failed.test_and_set()) first_error = std::current_exception();
    rendezvous.close(fmt::format("rank {} has failed", rank));
  };
  const auto run_rank = [&](int rank) {
    try {
      Group group(std::make_unique<Group::Member>(options.device, backend, rendezvous,
                                                  heap.handle(rank, timeout)));
      body(group);
      group.synchronize();
      rendezvous.close(fmt::format("rank {} has already returned", rank));
    } catch (...) {
      give_up(rank);
    }
  };

  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    try {
      threads.emplace_back(run_rank, rank);
    } catch (const std::system_error& error) {
      rendezvous.close(fmt::format("rank {} could not start", rank));
      fail("launch", "cannot start a thread for rank {}: {}", rank, error.what());
    }
  }
  threads.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace samebits
