// How a channel's ranks meet, and how they give up; once for both devices.
//
// A Team is what runs a channel: one thread on the CPU, a thread block on the GPU. All of it makes
// every call here.
//
//   leads()                 true for one of its threads
//   from_leader(make)       what that thread makes, for all
//   for_each_peer(visit)    calls visit(peer) on one thread for each rank, always the same one
//   sync(), all(condition)  barriers
//   pause(waited_ns)        between two looks at a flag, after the first kEagerLooks
//   watch()                 every kWatchNs of a wait, brings Status::ranks up to date
//
// A team that can sleep on a flag has these in place of pause(waited_ns):
//
//   pause(FlagWait)         may last until the flag changes or the next watch is due
//   wake(peer, flag)        ends that peer's pause on a flag that has changed
#pragma once

#include <cstdint>

#include "comm/atomics.h"
#include "comm/heap_handle.h"

namespace samebits {

// One word says that a rank has arrived, and for what: round | serial | digest. A few bits of the
// round are enough, because the word that it replaces is of the round before last. A new round
// and a revocation both change the upper half, which is all that a sleeping host thread sees.
class Flag {
 public:
  SAMEBITS_HD explicit Flag(std::uint64_t bits) : bits_(bits) {}
  SAMEBITS_HD Flag(std::uint32_t round, const Request& request)
      : bits_(std::uint64_t{round % kRounds} << 48 | std::uint64_t{request.serial} << 32 |
              request.digest) {}

  // Takes an arrival back.
  SAMEBITS_HD static Flag revoked_for(Fault fault) {
    return Flag(kRevoked | static_cast<std::uint32_t>(fault));
  }

  SAMEBITS_HD std::uint64_t bits() const { return bits_; }
  SAMEBITS_HD bool is_of(std::uint32_t round) const { return bits_ >> 48 == round % kRounds; }
  SAMEBITS_HD Fault fault() const {
    return static_cast<Fault>((bits_ & kRevoked) != 0 ? static_cast<std::uint32_t>(bits_) : 0);
  }
  SAMEBITS_HD bool agrees_with(const Request& request) const {
    const auto serial = static_cast<std::uint16_t>(bits_ >> 32);
    return static_cast<std::uint32_t>(bits_) == request.digest &&
           (serial == request.serial || serial == 0 || request.serial == 0);
  }

 private:
  static constexpr std::uint32_t kRounds = 1U << 15;
  static constexpr std::uint64_t kRevoked = std::uint64_t{1} << 63;

  std::uint64_t bits_;
};

struct FlagWait {
  std::uint64_t& flag;
  std::uint64_t seen;
  std::int64_t waited_ns;
  std::int64_t until_watch_ns;
};

template <class Team>
concept SleepsOnFlags = requires { &Team::wake; };

// A team's hold on a channel for one call.
template <class Team>
class Channel {
 public:
  SAMEBITS_HD Channel(const Team& team, const HeapHandle& heap, int index)
      : team_(team), heap_(heap), index_(index) {
    const std::uint32_t turn = team.from_leader([&] {
      const bool is_broken = shared::peek(heap.header().fault) != Fault::kNone;
      const std::uint32_t found = shared::increment(heap.flags(heap.rank, index).turn);
      if (found % 2 != 0) record(fault_of(Cause::kOverlapped, heap.rank));
      return is_broken ? found | 1 : found;
    });
    round_ = turn / 2;
    is_intact_ = turn % 2 == 0;
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  SAMEBITS_HD ~Channel() {
    if (team_.leads()) shared::put(heap_.flags(heap_.rank, index_).turn, 2 * round_);
  }

  // Once it is not, it never is again, in this call or a later one.
  SAMEBITS_HD bool is_intact() const { return is_intact_; }

  // What `peer` had filled when it came to the last meeting.
  SAMEBITS_HD const std::byte* offered_by(int peer) const {
    return heap_.outbox(peer, index_, round_);
  }

  // The other outbox. Each peer had read all of it before it came to the last meeting.
  SAMEBITS_HD std::byte* outbox() const { return heap_.outbox(heap_.rank, index_, round_ + 1); }

  // For a call that writes to its peers instead: where one will look after the next meeting, and
  // what they had written for this rank by the last.
  SAMEBITS_HD std::byte* inbox_of(int peer) const { return heap_.outbox(peer, index_, round_ + 1); }
  SAMEBITS_HD const std::byte* inbox() const { return offered_by(heap_.rank); }

  // Orders all that every rank's team did before it ahead of all that this team does after it. The
  // thread that has a peer calls greet(peer, post) once that has arrived; if `introduces`, the post
  // has its note.
  template <class Greet>
  SAMEBITS_HD void meet(const Request& request, bool introduces, std::uint64_t note, Greet greet) {
    arrive(request, introduces, note);
    await_all(request, greet);
  }

  // The two halves of that. Between them, the team may do what has nothing to do with the heap.
  SAMEBITS_HD void arrive(const Request& request, bool introduces, std::uint64_t note) {
    ++round_;
    team_.sync();
    team_.for_each_peer([&](int peer) {
      Post& post = post_at(peer, heap_.rank);
      if (introduces) {
        post.note = note;
        post.request = request;
      }
      shared::release(post.flag, Flag(round_, request).bits());
    });
    wake_peers();
  }

  template <class Greet>
  SAMEBITS_HD void await_all(const Request& request, Greet greet) {
    bool all_came = true;
    int dissenter = -1;
    team_.for_each_peer([&](int peer) {
      if (!all_came) return;
      const Flag flag = await(peer);
      all_came = flag.fault() == Fault::kNone;
      if (!all_came) return record(flag.fault());
      if (flag.agrees_with(request)) return greet(peer, post_at(heap_.rank, peer));
      if (dissenter < 0) dissenter = peer;
    });
    if (dissenter >= 0) {
      record(fault_of(Cause::kDisagreed, dissenter), &request,
             &post_at(heap_.rank, dissenter).request);
    }
    settle(all_came && dissenter < 0);
  }

  // A rank that gives up at its last meeting returns, and may overwrite a tensor that it had lent
  // while a late peer still reads it. It revokes its flags first, so a second look at them shows
  // whether anything that came of that peer can be trusted.
  SAMEBITS_HD void confirm() {
    bool stands = true;
    team_.for_each_peer([&](int peer) {
      const Fault fault = flag_of(peer).fault();
      if (fault == Fault::kNone) return;
      record(fault);
      stands = false;
    });
    settle(stands);
  }

 private:
  SAMEBITS_HD Post& post_at(int owner, int sender) const {
    return heap_.flags(owner, index_).posts[round_ % 2][sender];
  }

  SAMEBITS_HD Flag flag_of(int peer) const {
    return Flag(shared::acquire(post_at(heap_.rank, peer).flag));
  }

  // Only once every flag is set, since a peer that wakes may take this rank's core.
  SAMEBITS_HD void wake_peers() const {
    if constexpr (SleepsOnFlags<Team>) {
      team_.for_each_peer([&](int peer) { team_.wake(peer, post_at(peer, heap_.rank).flag); });
    }
  }

  // Its flag of this round, or one that has the fault.
  SAMEBITS_HD Flag await(int peer) const {
    std::int64_t start = 0;
    std::int64_t next_watch = Team::kWatchNs;
    for (int eager = Team::kEagerLooks;;) {
      const Flag flag = flag_of(peer);
      if (flag.is_of(round_) || flag.fault() != Fault::kNone) return flag;
      if (eager > 0) {
        --eager;
        continue;
      }
      const std::int64_t now = shared::nanoseconds();
      if (start == 0) start = now;
      const std::int64_t waited = now - start;
      if (waited >= next_watch) {
        next_watch = waited + Team::kWatchNs;
        team_.watch();
        const Fault fault = look_for_fault(waited > heap_.timeout_ns);
        if (fault != Fault::kNone) return Flag::revoked_for(fault);
      }
      if constexpr (SleepsOnFlags<Team>) {
        team_.pause({post_at(heap_.rank, peer).flag, flag.bits(), waited, next_watch - waited});
      } else {
        team_.pause(waited);
      }
    }
  }

  // What has become of a peer matters only if it has not arrived: it may have done so, and left.
  SAMEBITS_HD Fault look_for_fault(bool is_overdue) const {
    const Fault known = shared::peek(heap_.header().fault);
    if (known != Fault::kNone) return known;
    Fault worst = shared::acquire(heap_.status->ranks[heap_.rank]);
    int late = -1;
    SAMEBITS_NO_UNROLL
    for (int peer = 0; peer < heap_.world_size; ++peer) {
      if (flag_of(peer).is_of(round_)) continue;
      Fault fault = shared::acquire(heap_.status->ranks[peer]);
      const Flag flag = flag_of(peer);
      if (flag.is_of(round_)) continue;
      if (flag.fault() != Fault::kNone) fault = flag.fault();
      // Whom a rank disagrees with depends on its own side.
      if (cause_of(fault) == Cause::kDisagreed) fault = fault_of(Cause::kFailed, peer);
      worst = fault > worst ? fault : worst;
      late = late < 0 ? peer : late;
    }
    return worst == Fault::kNone && is_overdue && late >= 0 ? fault_of(Cause::kLate, late) : worst;
  }

  // Keeps the rank's first fault, and tells the host.
  SAMEBITS_HD void record(Fault fault, const Request* ours = nullptr,
                          const Request* theirs = nullptr) const {
    if (!shared::claim(heap_.header().fault, fault)) return;
    if (ours != nullptr) {
      heap_.status->ours = *ours;
      heap_.status->theirs = *theirs;
    }
    shared::release(heap_.status->fault, fault);
  }

  // After a disagreement the flags stay, so that each peer can see it from its own side.
  SAMEBITS_HD void settle(bool is_well) {
    is_intact_ = team_.all(is_well);
    if (is_intact_) return;
    team_.for_each_peer([&](int peer) {
      const Fault fault = shared::peek(heap_.header().fault);
      if (cause_of(fault) == Cause::kDisagreed) return;
      shared::announce(post_at(peer, heap_.rank).flag, Flag::revoked_for(fault).bits());
    });
    wake_peers();
    team_.sync();
  }

  Team team_;  // a reference would keep whatever has both out of registers
  const HeapHandle& heap_;
  int index_;
  std::uint32_t round_;
  bool is_intact_;
};

}  // namespace samebits
