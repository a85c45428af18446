// From checked, contiguous tensors to a Collective.
#pragma once

#include <optional>

#include "comm/collective.h"
#include "ops/checks.h"

namespace samebits {

// `shape`, with this many rows.
inline Dims with_rows(Dims shape, std::int64_t rows) {
  shape[0] = rows;
  return shape;
}

void check_message(const Checks& check, const ConstView& x);
void check_result(const Checks& check, std::string_view name, const ConstView& view,
                  const Dims& shape, DType dtype);
// Whether sums of x are to be kept in a wider type.
bool check_accumulate(const Checks& check, const ConstView& x, std::optional<DType> accumulate);

template <class Void>
using PartsOf = Parts<std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>>;

// A tensor that is this rank's part alone.
template <class Void>
PartsOf<Void> own_part(const BasicView<Void>& view, std::int64_t unit_bytes = kUnitBytes) {
  return {.data = static_cast<decltype(PartsOf<Void>::data)>(view.data),
          .dtype = view.dtype,
          .bytes = view.bytes(),
          .part_bytes = view.bytes(),
          .unit_bytes = static_cast<int>(unit_bytes)};
}

// One whose rows the ranks divide.
template <class Void>
PartsOf<Void> all_parts(const BasicView<Void>& view, int world_size,
                        std::int64_t unit_bytes = kUnitBytes) {
  PartsOf<Void> parts = own_part(view, unit_bytes);
  const Dims part = with_rows(view.shape, rows_per_rank(view.shape[0], world_size));
  parts.part_bytes = element_count(part) * size_of(view.dtype);
  parts.has_all = true;
  return parts;
}

Collective reducing(const Request& request, const View& out, const ConstView& x,
                    const Group::Member& member);
Collective scattering(const Request& request, const View& out, const ConstView& x, int world_size);
// `out` may end before the last ranks' rows do.
Collective gathering(const Request& request, const View& out, const ConstView& x);

}  // namespace samebits
