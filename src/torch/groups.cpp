// The life of a group.
#include "groups.h"

#include <dlfcn.h>
#include <unistd.h>

#include <bit>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "core/attempt.h"
#include "core/format.h"
#include "errors.h"
#include "samebits/matmul.h"

namespace samebits::binding {
namespace {

struct Groups {
  std::mutex mutex;
  std::map<std::int64_t, std::shared_ptr<Group>> by_number;
};

Groups& groups() {
  static auto* const instance = new Groups;  // Python closes them, while CUDA is still there
  return *instance;
}

template <class Call>
const char* reported(Call call) {
  return attempt([&] { keeping_errors(call); });
}

// Python runs a signal's handler only between its own instructions, so a wait has to ask. Its
// functions are looked up at run time, since one build serves every Python.
class Signals {
 public:
  // Whether a handler has raised, as that of Ctrl-C does. The exception is kept.
  static bool have_raised() {
    if (gettid() != getpid()) return false;  // only the main thread handles them
    const int state = python<int()>("PyGILState_Ensure")();
    const bool raised = python<int()>("PyErr_CheckSignals")() != 0;
    if (raised) python<void(void**, void**, void**)>("PyErr_Fetch")(kept, kept + 1, kept + 2);
    python<void(int)>("PyGILState_Release")(state);
    return raised;
  }

  // With the GIL.
  static void raise_again() {
    if (kept[0] == nullptr) return;
    python<void(void*, void*, void*)>("PyErr_Restore")(std::exchange(kept[0], nullptr), kept[1],
                                                       kept[2]);
  }

 private:
  template <class Function>
  static Function* python(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }

  static inline thread_local void* kept[3] = {};
};

void close_op(std::int64_t number) {
  const auto outlives_the_lock = find_group("close", number);
  const std::lock_guard lock(groups().mutex);
  groups().by_number.erase(number);
}

void abandon_op(std::int64_t number) { find_group("abandon", number)->abandon(); }

// `stream` is a cudaStream_t, or 0 on the CPU.
void synchronize_op(std::int64_t number, std::int64_t stream) {
  find_group("synchronize", number)->synchronize({std::bit_cast<void*>(stream)});
}

void barrier_op(std::int64_t number) { find_group("barrier", number)->barrier(); }

std::int64_t shards_per_rank_op(std::int64_t k, std::int64_t shards, std::int64_t world_size) {
  return shards_per_rank(k, shards, static_cast<int>(world_size));
}

}  // namespace

std::shared_ptr<Group> find_group(std::string_view op, std::int64_t number) {
  const std::lock_guard lock(groups().mutex);
  const auto found = groups().by_number.find(number);
  if (found == groups().by_number.end()) throw Error(formatted("{}: the group is closed", op));
  return found->second;
}

STABLE_TORCH_LIBRARY_FRAGMENT(samebits_host, library) {
  library.def("close(int group) -> ()");
  library.def("abandon(int group) -> ()");
  library.def("synchronize(int group, int stream) -> ()");
  library.def("barrier(int group) -> ()");
  library.def("shards_per_rank(int k, int shards, int world_size) -> int");
}
STABLE_TORCH_LIBRARY_IMPL(samebits_host, CompositeExplicitAutograd, library) {
  library.impl("close", boxed_for_host<close_op>);
  library.impl("abandon", boxed_for_host<abandon_op>);
  library.impl("synchronize", boxed_for_host<synchronize_op>);
  library.impl("barrier", boxed_for_host<barrier_op>);
  library.impl("shards_per_rank", boxed_for_host<shards_per_rank_op>);
}

// For ctypes, what no operator can do in PyTorch 2.10's stable ABI: take a callback, give memory
// with a deleter, or run with the GIL. A result is null, or an error's message.
#pragma GCC visibility push(default)
extern "C" {

// `cuda_index` is -1 for the CPU. `all_gather` returns whether it could.
const char* samebits_join(std::int64_t number, int rank, int world_size, int cuda_index,
                          std::int64_t heap_size, double timeout,
                          bool (*all_gather)(const void* own, void* all, std::int64_t bytes)) {
  const auto rendezvous = [=](std::span<const std::byte> own, std::span<std::byte> all) {
    if (!all_gather(own.data(), all.data(), std::ssize(own))) throw Error("Group: no rendezvous");
  };
  return reported([&] {
    const auto group = std::make_shared<Group>(
        rank, world_size, rendezvous,
        GroupOptions{.device = cuda_index < 0 ? Device::cpu() : Device::cuda(cuda_index),
                     .heap_size = heap_size,
                     .timeout = std::chrono::duration<double>(timeout),
                     .holds_tensors = true,
                     .interrupted = Signals::have_raised});
    const std::lock_guard lock(groups().mutex);
    groups().by_number[number] = group;
  });
}

// `dtype` is a DType's value. The memory is the owner's until samebits_release.
const char* samebits_empty(std::int64_t number, const std::int64_t* sizes, int dimensions,
                           int dtype, void** data, Tensor** owner) {
  return reported([&] {
    const Dims shape(std::span(sizes, dimensions));
    *owner = new Tensor(find_group("empty", number)->empty(shape, static_cast<DType>(dtype)));
    *data = (*owner)->view().data;
  });
}

const char* samebits_release(Tensor* owner) {
  return reported([&] { delete owner; });
}

void samebits_raise_signal() { Signals::raise_again(); }
}
#pragma GCC visibility pop

}  // namespace samebits::binding
