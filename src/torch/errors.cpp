#include "errors.h"

#include <utility>

namespace samebits::binding {
namespace {

thread_local ErrorCode kept_code = ErrorCode::kOther;

std::int64_t take_error_code() {
  return static_cast<std::int64_t>(std::exchange(kept_code, ErrorCode::kOther));
}

}  // namespace

void keep_and_throw(const Error& error) {
  kept_code = error.code();
  throw error;
}

void forget_error() { kept_code = ErrorCode::kOther; }

STABLE_TORCH_LIBRARY_FRAGMENT(samebits_host, library) { library.def("take_error_code() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(samebits_host, CompositeExplicitAutograd, library) {
  library.impl("take_error_code", boxed_for_host<take_error_code>);
}

}  // namespace samebits::binding
