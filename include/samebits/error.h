#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#define SAMEBITS_API __attribute__((visibility("default")))

namespace samebits {

/// The failures that a program may want to handle in their own way.
enum class ErrorCode : std::uint8_t {
  kOther,
  kOutOfMemory,
  kOutOfReach,    ///< Ranks are on different machines, or cannot see one another's processes.
  kNoPeerAccess,  ///< Ranks are on one machine, but their GPUs cannot safely share memory.
  kGroupFault,    ///< A rank was late, died, left or disagreed. The group cannot be used again.
};

/// The one exception that samebits throws. Its message names the operation and the values at fault.
class SAMEBITS_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_ = ErrorCode::kOther;
};

}  // namespace samebits
