#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "comm/member.h"
#include "comm/thread_rendezvous.h"
#include "core/fail.h"
#include "ops/backends.h"
#include "samebits/group.h"

namespace samebits {
namespace {

int checked_world(std::int64_t world_size) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    fail("launch", "world_size={}; use 1 to {}", world_size, kMaxWorldSize);
  }
  return static_cast<int>(world_size);
}

}  // namespace

void launch(const std::function<void(Group&)>& body, int world_size, const GroupOptions& options) {
  launch_on(body, std::vector(checked_world(world_size), options.device), options);
}

void launch_on(const std::function<void(Group&)>& body, std::span<const Device> devices,
               const GroupOptions& options) {
  const int world_size = checked_world(std::ssize(devices));
  for (const Device device : devices) backend_for(device);
  ThreadRendezvous rendezvous(world_size);
  std::atomic_flag failed;
  std::exception_ptr first_error;
  const auto run_rank = [&](int rank) {
    std::optional<Group> group;
    try {
      const auto meet = [&](auto own, auto all) { rendezvous.all_gather(rank, own, all); };
      GroupOptions own = options;
      own.device = devices[rank];
      auto joining = std::make_unique<Group::Member>(Group::Member::Origin::kLaunched, rank,
                                                     world_size, meet, own, backend_for);
      const Group::Member& member = *joining;
      body(group.emplace(std::move(joining)));
      // A fault that the body has not seen must not pass for a result.
      if (!member.has_raised_fault()) group->synchronize();
    } catch (...) {
      // The cause is kept before the others are told, so it comes ahead of the errors it causes.
      if (!failed.test_and_set()) first_error = std::current_exception();
      group ? group->abandon() : rendezvous.close();
    }
  };

  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    try {
      threads.emplace_back(run_rank, rank);
    } catch (const std::system_error& error) {
      rendezvous.close();
      fail("launch", "cannot start a thread for rank {}: {}", rank, error.what());
    }
  }
  threads.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace samebits
