#pragma once

#include <cstdint>
#include <functional>

#include "core/integer.h"

namespace samebits::cpu {

int thread_count();
void set_thread_count(int threads);

// Calls body(0) to body(tasks - 1) on up to thread_count() threads, the caller's among them, each
// under a FloatEnvironment. Several threads may call it at once, and so may a forked child.
void parallel_for(std::int64_t tasks, const std::function<void(std::int64_t)>& body);

// The same, with a call of body(first, end) for each of the runs that cover the count.
template <class Body>
void in_runs(std::int64_t count, std::int64_t run, Body body) {
  parallel_for(ceil_div(count, run),
               [&](std::int64_t task) { body(task * run, lesser((task + 1) * run, count)); });
}

}  // namespace samebits::cpu
