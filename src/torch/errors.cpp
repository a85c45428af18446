#include "errors.h"

#include <optional>
#include <string_view>

namespace samebits::binding {
namespace {

thread_local std::optional<Error> last_error;

}  // namespace

void keep_and_throw(const Error& error) {
  last_error = error;
  throw error;
}

// The ErrorCode of the exception that has this message, if that is the thread's last.
extern "C" SAMEBITS_API int samebits_error_code(const char* message) {
  const bool is_last = last_error && std::string_view(message).starts_with(last_error->what());
  return static_cast<int>(is_last ? last_error->code() : ErrorCode::kOther);
}

}  // namespace samebits::binding
