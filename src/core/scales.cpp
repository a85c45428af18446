#include "core/scales.h"

#include "core/fail.h"
#include "core/integer.h"

namespace samebits {

std::string_view to_string(Scheme scheme) {
  switch (scheme) {
    case Scheme::kToken:
      return "token";
    case Scheme::kStatic:
      return "static";
    case Scheme::kTensor:
      return "tensor";
    case Scheme::kGroup:
      return "group";
    case Scheme::kBlock:
      return "block";
    case Scheme::kMxfp8:
      return "mxfp8";
  }
  return "an unknown scheme";
}

Dims scale_shape(const Dims& shape, Scheme scheme) {
  if (scheme > Scheme::kMxfp8) {
    fail("quantize", "scheme {} is unknown; expected one of Scheme", static_cast<int>(scheme));
  }
  if (shape.size() == 0) fail("quantize", "x is a scalar; it needs at least one dimension");
  Dims scales = shape;
  scales[-1] = has_groups(scheme) ? ceil_div(shape[-1], 1 << group_shift(scheme)) : 1;
  if (scheme == Scheme::kBlock && shape.size() > 1) scales[-2] = ceil_div(shape[-2], kBandRows);
  for (int dim = 0; has_one_scale(scheme) && dim < shape.size(); ++dim) scales[dim] = 1;
  return scales;
}

template <class Void>
BasicQuantizedView<Void> BasicQuantizedView<Void>::narrow(int dim, std::int64_t start,
                                                          std::int64_t length) const {
  BasicQuantizedView part{data.narrow(dim, start, length), scale, scheme};
  const int from_end = dim < 0 ? dim : dim - data.rank();
  if (has_one_scale(scheme) || (from_end == -1 && !has_groups(scheme))) return part;
  const int shared = from_end == -1                               ? 1 << group_shift(scheme)
                     : from_end == -2 && scheme == Scheme::kBlock ? kBandRows
                                                                  : 1;
  for (const std::int64_t cut : {start, start + length}) {
    if (cut % shared != 0 && cut != data.shape[dim]) {
      fail("narrow", "a cut at {} of dimension {} is inside a \"{}\" scale; use a multiple of {}",
           cut, dim, to_string(scheme), shared);
    }
  }
  part.scale = scale.narrow(dim, ceil_div(start, shared), ceil_div(length, shared));
  return part;
}

template struct BasicQuantizedView<void>;
template struct BasicQuantizedView<const void>;

}  // namespace samebits
