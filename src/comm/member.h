#pragma once

#include <string>
#include <string_view>

#include "comm/exchange.h"
#include "comm/rendezvous.h"
#include "core/backend.h"
#include "samebits/group.h"

namespace samebits {

// One rank's part in a group: it keeps the rank in step with its peers and runs its collectives.
class Group::Member {
 public:
  Member(Device device, Backend& backend, Rendezvous& rendezvous, const HeapHandle& heap);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  Device device() const { return device_; }
  const HeapHandle& heap() const { return heap_; }
  Stream stream() const { return stream_; }

  // `arguments` is what every rank must agree on, in words fit for an error.
  void run(std::string_view op, const std::string& arguments, const Collective& call,
           Stream stream);
  void synchronize(std::string_view op);
  void barrier();

 private:
  void agree(std::string_view op, const std::string& request, Stream stream);
  void raise_if_gave_up(std::string_view op) const;

  Device device_;
  Backend& backend_;
  Rendezvous& rendezvous_;
  HeapHandle heap_;
  Stream stream_;
  Stream last_stream_;  // of the latest collective
};

}  // namespace samebits
