#include "samebits/tensor.h"

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/checks.h"

namespace samebits {

Tensor::Tensor(const Dims& shape, DType dtype, Device device)
    : view_{nullptr, dtype, device, shape} {
  Backend& backend = backend_for(device);
  if (view_.count() == 0) return;
  view_.data = backend.allocate(view_.bytes());
  if (view_.data == nullptr) {
    fail(ErrorCode::kOutOfMemory, "Tensor",
         "out of memory on {}: {} {} needs {} MiB, and {} MiB are free", to_string(device),
         to_string(dtype), to_string(shape), view_.bytes() >> 20, backend.info().free_memory >> 20);
  }
  memory_.reset(view_.data, [&backend](void* data) { backend.release(data); });
}

Tensor Tensor::copy_of(const ConstView& source, Device device, Stream stream) {
  Tensor tensor(source.shape, source.dtype, device);
  copy(tensor, source, stream);
  return tensor;
}

void copy(const View& to, const ConstView& from, Stream stream) {
  Checks("copy", from.device).input("from", from);
  const Checks check("copy", to.device);
  check.output("to", to, from.shape);
  check.dtype("to", to, from.dtype);
  check.contiguous("from", from);
  check.contiguous("to", to);
  Backend& backend = backend_for(from.device.type == DeviceType::kCuda ? from.device : to.device);
  if (from.count() > 0) backend.copy(to.data, from.data, from.bytes(), stream);
}

}  // namespace samebits
