#pragma once

#include <cstdint>
#include <functional>

namespace samebits::cpu {

int thread_count();
void set_thread_count(int threads);

// Calls body(0) to body(tasks - 1) on up to thread_count() threads, the caller's among them, each
// under a FloatEnvironment. Several threads may call it at once, and so may a forked child.
void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t)>& body);

}  // namespace samebits::cpu
