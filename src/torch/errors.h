// An exception reaches Python as a RuntimeError, with its message and nothing else. So a thread
// keeps its last error, and Python asks for the code.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <new>

#include "samebits/error.h"

namespace samebits::binding {

[[noreturn]] void keep_and_throw(const Error& error);

template <class Call>
void keeping_errors(Call call) {
  try {
    call();
  } catch (const Error& error) {
    keep_and_throw(error);
  } catch (const std::bad_alloc&) {
    keep_and_throw({ErrorCode::kOutOfMemory, "samebits: out of memory on cpu"});
  }
}

// An operator's kernel, as the dispatcher takes it.
template <auto kFunction>
void boxed(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  keeping_errors([&] { TORCH_BOX(kFunction)(stack, arguments, results); });
}

}  // namespace samebits::binding
