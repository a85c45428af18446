#include "comm/member.h"

#include <condition_variable>

#include "comm/host_team.h"
#include "core/fail.h"

namespace samebits {
namespace {

constexpr std::chrono::milliseconds kWatchdogPeriod(20);
// Thread blocks that wait for a peer on their own GPU could leave it no room to finish its earlier
// kernels. If they are more than this, one block of each rank waits first.
constexpr int kMostUngatedBlocks = 32;
// A product's blocks take whole multiprocessors, and so leave a late rank all of its own.
constexpr int kMostUngatedProducts = 4;

std::string_view name_of(Group::Member::Origin origin) {
  return origin == Group::Member::Origin::kLaunched ? "launch" : "Group";
}

}  // namespace

Group::Member::Member(Origin origin, int rank, int world_size, const Rendezvous& rendezvous,
                      const GroupOptions& options, Backend& (*backend_for)(Device))
    : origin_(origin),
      device_(options.device),
      interrupted_(options.interrupted),
      heap_(name_of(origin), rank, world_size, rendezvous, options, backend_for),
      meets_on_host_(origin == Origin::kLaunched || heap_.has_gpu_threads()),
      meeting_place_(heap_.board().meeting_place()) {
  meeting_place_.layout.is_oversubscribed = heap().layout.is_oversubscribed;
  meeting_place_.timeout_ns = heap().timeout_ns;
  meeting_place_.status = &meeting_status_;
  // A rank may be what serves the rendezvous, so none goes on until all have finished with it.
  if (heap_.spans_processes()) meet_on_host({});
  if (device_.type != DeviceType::kCuda) return;
  // Kernels wait while this rank's thread does anything else.
  watchdog_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any sleep;
    std::unique_lock lock(mutex);
    while (!sleep.wait_for(lock, stop, kWatchdogPeriod, [&] { return stop.stop_requested(); })) {
      spread_faults();
    }
  });
}

Group::Member::~Member() {
  if (std::uncaught_exceptions() > exceptions_) abandon();
  try {
    wait_until_idle(stream());
  } catch (const Error&) {  // the GPU is lost, or the process is ending
    abandon();
  }
  spread_faults();
}

template <class Start>
void Group::Member::run_in_turn(Request request, Stream stream, bool is_gated, Start start) {
  const std::string_view op = to_string(request.operation);
  const auto lock = enter(op);
  Port& port = heap_.port();
  const bool is_captured = port.follow(stream);
  if (is_captured) request.serial = captured_calls_ = captured_calls_ % 0xFFFF + 1;

  // Meeting before and after a launch keeps one process's kernels, which wait for one another, from
  // queueing behind anything that waits for them: another rank's next kernel, a lazy module load, a
  // cudaFree. The last waits for peer GPUs too.
  const bool meets_after = heap_.has_gpu_threads() && !is_captured;
  if (meets_on_host_ && !is_captured) meet_on_host(request, stream);
  if (is_gated) {
    Collective gate;
    gate.request = request;
    port.run(heap(), gate, stream, watch_);
    if (meets_after) meet_on_host(request);
  }
  start(request);
  if (meets_after) meet_on_host(request);
  port.lead(stream);
  raise_fault(op);
}

void Group::Member::run(Collective call, Stream stream) {
  if (call.x.part_bytes > 0) plan_pieces(call, heap(), tuning());
  const HeapLayout& layout = heap().layout;
  const bool is_gated = !call.follows_meeting && layout.sharers > 1 &&
                        channels_for(call, layout) * layout.sharers > kMostUngatedBlocks;
  run_in_turn(call.request, stream, is_gated, [&](const Request& request) {
    call.request = request;
    heap_.port().run(heap(), call, stream, watch_);
  });
}

void Group::Member::run(const Request& request, const Fusion& fusion, Stream stream) {
  fusion.prepare(stream);
  run_in_turn(request, stream, heap().layout.sharers > kMostUngatedProducts,
              [&](const Request& numbered) { fusion.start(numbered, stream); });
}

void Group::Member::synchronize(std::string_view op, Stream stream) {
  refuse_if_inherited(op);
  wait_until_idle(stream);
  wait_until_idle(this->stream());
  raise_fault(op);
}

void Group::Member::barrier(const Request& request) {
  const std::string_view op = to_string(request.operation);
  const auto lock = enter(op);
  synchronize(op, stream());
  if (meets_on_host_) return meet_on_host(request);
  // On the device, where a peer that asks for something else would be.
  Collective nothing;
  nothing.request = request;
  run(nothing, stream());
  synchronize(op, stream());
}

Tensor Group::Member::empty(const Dims& shape, DType dtype) {
  const auto lock = enter("empty");
  barrier(Request::of(Operation::kEmpty, dtype, shape));
  return heap_.take(shape, dtype);
}

void Group::Member::abandon() const {
  if (is_inherited()) return;
  heap_.board().declare(shared::acquire(heap().status->fault));
  heap_.board().declare(fault_of(Cause::kFailed, heap().rank));
}

void Group::Member::refuse_if_inherited(std::string_view op) const {
  if (is_inherited()) fail(op, "the group belongs to the process that this one was forked from");
}

std::unique_lock<std::recursive_mutex> Group::Member::enter(std::string_view op) {
  refuse_if_inherited(op);
  std::unique_lock lock(calls_, std::try_to_lock);
  // Another rank could take the two calls in the other order.
  if (!lock) heap_.board().declare(fault_of(Cause::kOverlapped, heap().rank));
  raise_fault(op);
  return lock;
}

void Group::Member::meet_on_host(const Request& request, std::optional<Stream> stream) {
  const std::string_view op = to_string(request.operation);
  const HostTeam team(meeting_place_, watch_);
  std::uint64_t* streams = team.inbound().notes;
  Channel(team, meeting_place_, 0)
      .meet(request, true, reinterpret_cast<std::uintptr_t>(stream.value_or(Stream{}).handle),
            [&](int peer, const Post& post) { streams[peer] = post.note; });

  const Fault fault = shared::acquire(meeting_status_.fault);
  if (origin_ == Origin::kLaunched && cause_of(fault) == Cause::kDisagreed) {
    shared::put(meeting_place_.header().fault, Fault::kNone);
    shared::release(meeting_status_.fault, Fault::kNone);
    fail(op, "{}", describe(fault, meeting_status_, heap().rank, 0));
  }
  if (fault != Fault::kNone) {
    heap_.board().declare(shared::acquire(heap().status->fault));
    heap_.board().declare(fault);
    raise_fault(op);
  }
  const Board::Ranks companions = stream ? heap_.companions() : 0;
  for (int peer = 0; peer < heap().world_size; ++peer) {
    for (int earlier = 0; companions[peer] && earlier < peer; ++earlier) {
      if (!companions[earlier] || streams[earlier] != streams[peer]) continue;
      fail(op, "ranks {} and {} gave the same stream, on which each would wait for the other; {}",
           earlier, peer, "give each its own");
    }
  }
}

// A kernel ends by its deadline at the latest, so this does too.
void Group::Member::wait_until_idle(Stream stream) {
  const std::int64_t start = shared::nanoseconds();
  std::int64_t next_watch = HostTeam::kWatchNs;
  while (!heap_.port().is_idle(stream)) {
    const std::int64_t waited = shared::nanoseconds() - start;
    if (waited >= next_watch) {
      next_watch = waited + HostTeam::kWatchNs;
      watch();
    }
    pause_after(waited, heap().layout.is_oversubscribed);
  }
}

// Between this rank's kernels and the other ranks' hosts, both ways. Any thread may call it.
void Group::Member::spread_faults() {
  const Board& board = heap_.board();
  board.declare(shared::acquire(heap().status->fault));
  board.notice_deaths();
  board.copy_faults(*heap().status);
  board.copy_faults(meeting_status_);
}

void Group::Member::watch() {
  if (interrupted_ && interrupted_()) {
    heap_.board().declare(fault_of(Cause::kInterrupted, heap().rank));
  }
  spread_faults();
}

void Group::Member::raise_fault(std::string_view op) {
  const Fault fault = heap_.board().declare(shared::acquire(heap().status->fault));
  if (fault == Fault::kNone) return;
  has_raised_fault_ = true;
  const bool is_kernels = fault == shared::acquire(heap().status->fault);
  fail(ErrorCode::kGroupFault, op, "{}; the group cannot be used again",
       describe(fault, is_kernels ? *heap().status : meeting_status_, heap().rank,
                static_cast<double>(heap().timeout_ns) * 1e-9));
}

}  // namespace samebits
