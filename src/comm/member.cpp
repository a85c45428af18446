#include "comm/member.h"

#include <atomic>

#include "core/fail.h"

namespace samebits {

Group::Member::Member(Device device, Backend& backend, Rendezvous& rendezvous,
                      const HeapHandle& heap)
    : device_(device),
      backend_(backend),
      rendezvous_(rendezvous),
      heap_(heap),
      stream_(backend.create_stream()),
      last_stream_(stream_) {}

Group::Member::~Member() { backend_.destroy_stream(stream_); }

void Group::Member::run(std::string_view op, const std::string& arguments, const Collective& call,
                        Stream stream) {
  // A rank's collectives share its flags, so two of them must never run at once.
  if (stream != last_stream_) backend_.synchronize(last_stream_);
  last_stream_ = stream;
  raise_if_gave_up(op);

  // The kernels wait for one another on one GPU. Meeting before and after the launch keeps them
  // from queueing behind anything that waits for them: another rank's next kernel, a lazy module
  // load, a cudaFree.
  agree(op, fmt::format("{} of {}", op, arguments), stream);
  if (call.part_bytes > 0) backend_.collective(heap_, call, stream);
  if (device_.type == DeviceType::kCuda) rendezvous_.all_gather(op, heap_.rank, "");
  raise_if_gave_up(op);
}

void Group::Member::synchronize(std::string_view op) {
  backend_.synchronize(stream_);
  if (last_stream_ != stream_) backend_.synchronize(last_stream_);
  last_stream_ = stream_;
  raise_if_gave_up(op);
}

void Group::Member::barrier() {
  synchronize("barrier");
  agree("barrier", "barrier", stream_);
}

void Group::Member::agree(std::string_view op, const std::string& request, Stream stream) {
  const auto messages = rendezvous_.all_gather(
      op, heap_.rank, fmt::format("{}@{}", request, static_cast<const void*>(stream.handle)));
  for (int peer = 0; peer < heap_.world_size; ++peer) {
    const std::string_view message = messages[peer];
    if (const auto theirs = message.substr(0, message.rfind('@')); theirs != request) {
      fail(op, "rank {} asked for {}, but rank {} for {}", peer, theirs, heap_.rank, request);
    }
  }
  if (device_.type != DeviceType::kCuda) return;
  for (int peer = 0; peer < heap_.world_size; ++peer) {
    for (int earlier = 0; earlier < peer; ++earlier) {
      if (messages[earlier] != messages[peer]) continue;
      fail(op, "ranks {} and {} gave the same stream, on which each would wait for the other; {}",
           earlier, peer, "use Group::stream()");
    }
  }
}

void Group::Member::raise_if_gave_up(std::string_view op) const {
  if (const int status = std::atomic_ref(*heap_.status).load(); status != 0) {
    fail(op, "rank {} did not send its part within {:g} s, so rank {}'s results since are NaN",
         late_peer(status), static_cast<double>(heap_.timeout_ns) * 1e-9, heap_.rank);
  }
}

}  // namespace samebits
