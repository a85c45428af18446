#pragma once

#include <stdexcept>

#define SAMEBITS_API __attribute__((visibility("default")))

namespace samebits {

/// The one exception that samebits throws. Its message names the operation and the values at fault.
class SAMEBITS_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace samebits
