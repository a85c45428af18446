#include "comm/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "core/format.h"
#include "samebits/error.h"

namespace samebits {
namespace {

struct Handle {
  pid_t process;
  int file;
};

std::string label(const Token& token) {
  return formatted("samebits-{:016x}{:016x}", token[0], token[1]);
}

[[noreturn]] void give_up(std::string_view step, int file = -1) {
  const std::string reason = std::generic_category().message(errno);
  if (file >= 0) close(file);
  throw Error(formatted("cannot {} shared memory: {}", step, reason));
}

struct flock mark(int index, int type) {
  struct flock lock{};
  lock.l_type = static_cast<short>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

}  // namespace

SharedMemory::SharedMemory(std::int64_t bytes)
    : Block({new_token(), bytes}), file_(memfd_create(label(name_.token).c_str(), MFD_CLOEXEC)) {
  if (file_ < 0 || fchmod(file_, S_IRUSR | S_IWUSR) != 0 || ftruncate(file_, bytes) != 0) {
    give_up("create", file_);
  }
  const Handle handle{getpid(), file_};
  std::memcpy(name_.handle.data(), &handle, sizeof(handle));
  map();
}

SharedMemory::SharedMemory(const Name& name) : Block(name) {
  Handle handle{};
  std::memcpy(&handle, name.handle.data(), sizeof(handle));
  const std::string path = formatted("/proc/{}/fd/{}", handle.process, handle.file);
  // Elsewhere, the same numbers are some other process's file.
  std::error_code ignored;
  const std::string target = std::filesystem::read_symlink(path, ignored);
  if (target.find(label(name.token)) == std::string::npos) {
    throw Error("it is on another machine, in another container, or another user's");
  }
  file_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file_ < 0) give_up("open");
  map();
}

SharedMemory::~SharedMemory() {
  munmap(data_, name_.bytes);
  close(file_);
}

void SharedMemory::map() {
  void* memory = mmap(nullptr, name_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (memory == MAP_FAILED) give_up("map", file_);
  data_ = static_cast<std::byte*>(memory);
}

void SharedMemory::hold_mark(int index, bool holds) const {
  struct flock lock = mark(index, holds ? F_WRLCK : F_UNLCK);
  if (fcntl(file_, F_SETLK, &lock) != 0 && holds) give_up("lock");
}

bool SharedMemory::is_held_elsewhere(int index) const {
  struct flock lock = mark(index, F_WRLCK);
  return fcntl(file_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace samebits
