// An exception reaches Python as a RuntimeError, with its message and nothing else. So a thread
// keeps the code of its last error, and Python takes that and puts it on the exception.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <new>

#include "samebits/error.h"

namespace samebits::binding {

[[noreturn]] void keep_and_throw(const Error& error);
void forget_error();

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

// The kernel of an operator without tensors. A finalizer may call one at any moment, so it leaves
// alone a code that Python is about to take.
template <auto kFunction>
void boxed_for_host(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  keeping_errors([&] { TORCH_BOX(kFunction)(stack, arguments, results); });
}

// An operator's kernel, as the dispatcher takes it.
template <auto kFunction>
void boxed(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) {
  forget_error();  // nothing takes the code of an error in a compiled graph
  boxed_for_host<kFunction>(stack, arguments, results);
}

}  // namespace samebits::binding
