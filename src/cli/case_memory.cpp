#include "cli/case_memory.h"

#include "cli/seeded.h"
#include "samebits/scalar.h"

namespace samebits::cli {

std::vector<Tensor> CaseMemory::results() const {
  std::vector<Tensor> copies;
  copies.reserve(results_.size());
  for (const View& result : results_) copies.push_back(Tensor::copy_of(result, Device::cpu()));
  return copies;
}

View CaseMemory::place(const ConstView& source, std::int64_t offset) {
  const View memory = scratch({source.count() + offset}, source.dtype);
  const View view{memory.narrow(0, offset, source.count()).data, source.dtype, device_,
                  source.shape};
  copy(view, source, {});
  return view;
}

View CaseMemory::rows_of(const ConstView& all) {
  return how_.first_row ? place(all.narrow(0, *how_.first_row, rows_), 1) : place(all);
}

ConstView CaseMemory::drawn(std::uint64_t seed, std::int64_t width) {
  return rows_of(seeded({case_.m, width}, case_.dtype, seed, 0));
}

std::span<std::byte> CaseMemory::workspace(std::int64_t bytes) {
  return {static_cast<std::byte*>(scratch({bytes}, DType::kFloat8E4M3).data),
          static_cast<std::size_t>(bytes)};
}

QuantizedView CaseMemory::blank(const Dims& shape, Scheme scheme) {
  constexpr float kStaticScale = 0.03F;
  return {scratch(shape, DType::kFloat8E4M3),
          scheme == Scheme::kStatic ? place({&kStaticScale, DType::kFloat32, Device::cpu(), {}})
                                    : scratch(scale_shape(shape, scheme), scale_dtype(scheme)),
          scheme};
}

void CaseMemory::fill(const QuantizedView& out, const ConstView& x) const {
  how_.device ? quantize(out, x, {}) : scalar::quantize(out, x);
}

QuantizedView CaseMemory::quantized(const ConstView& x, Scheme scheme) {
  const QuantizedView out = blank(x.shape, scheme);
  fill(out, x);
  return out;
}

}  // namespace samebits::cli
