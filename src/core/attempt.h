#pragma once

#include <exception>
#include <string>

namespace samebits {

// For a C function, which cannot throw: null, or the error's message, which lasts until the thread
// makes the same call again.
template <class Call>
const char* attempt(Call call) {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace samebits
