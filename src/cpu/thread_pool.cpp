#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/fail.h"
#include "core/float_environment.h"
#include "samebits/device.h"

namespace samebits::cpu {
namespace {

class Job {
 public:
  Job(std::int64_t tasks, const std::function<void(std::int64_t)>& body)
      : tasks_(tasks), body_(body) {}

  void work() noexcept {
    const FloatEnvironment environment;
    try {
      for (std::int64_t task = next_++; task < tasks_; task = next_++) body_(task);
    } catch (...) {
      next_ = tasks_;
      if (!failed_.test_and_set()) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  int helpers = 0;  // at work on it now; guarded by the pool's mutex

 private:
  std::int64_t tasks_;
  const std::function<void(std::int64_t)>& body_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic_flag failed_;
  std::exception_ptr error_;
};

// A caller can always finish its job alone, so no job waits for a worker to come free.
class Pool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    hire(helpers);
    openings_.insert(openings_.end(), helpers, &job);
    lock.unlock();
    for (int i = 0; i < helpers; ++i) opened_.notify_one();
    job.work();
    lock.lock();
    std::erase(openings_, &job);
    finished_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void hire(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // fewer threads give the same bits
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [&] { return !openings_.empty(); });
      Job& job = *openings_.back();
      openings_.pop_back();
      ++job.helpers;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable finished_;
  std::vector<Job*> openings_;
  int workers_ = 0;
};

// Never destroyed, since its workers outlive main. A forked child has none of them, and perhaps a
// locked mutex, so it starts again.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

int default_thread_count() {
  const char* setting = std::getenv("SAMEBITS_NUM_THREADS");
  if (setting != nullptr && *setting != '\0') {
    const std::string_view text = setting;
    int threads = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), threads);
    if (error != std::errc{} || end != text.end() || threads < 1 || threads > kMaxThreads) {
      fail("SAMEBITS_NUM_THREADS", "\"{}\" is not a number from 1 to {}", text, kMaxThreads);
    }
    return threads;
  }
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0
             ? CPU_COUNT(&cores)
             : std::clamp<int>(static_cast<int>(std::thread::hardware_concurrency()), 1,
                               kMaxThreads);
}

std::atomic<int> chosen_thread_count = 0;

}  // namespace

int thread_count() {
  if (const int chosen = chosen_thread_count; chosen > 0) return chosen;
  static const int by_default = default_thread_count();
  return by_default;
}

void set_thread_count(int threads) { chosen_thread_count = threads; }

void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t)>& body) {
  Job job(tasks, body);
  const auto helpers = static_cast<int>(std::min<std::int64_t>(tasks, thread_count())) - 1;
  if (helpers > 0) {
    pool().run(job, helpers);
  } else {
    job.work();
  }
  job.rethrow();
}

}  // namespace samebits::cpu
