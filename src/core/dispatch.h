// From a DType at run time to the format's type. Callers have checked that the dtype is one of
// those named.
#pragma once

#include <cstdint>

#include "arith/formats.h"
#include "samebits/quantize.h"
#include "samebits/view.h"

namespace samebits {

// Calls `body` with a value of bf16 or fp16.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SAMEBITS_HD decltype(auto) with_half(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(arith::BFloat16{});
  return body(arith::Float16{});
}

// Calls `body` with a value of bf16, fp16 or fp32.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SAMEBITS_HD decltype(auto) with_float(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  return with_half(dtype, body);
}

// Or of e4m3.
template <class Body>
decltype(auto) with_any(DType dtype, Body body) {
  if (dtype == DType::kFloat8E4M3) return body(arith::E4M3{});
  return with_float(dtype, body);
}

// Calls `body` with a value of the type that the scheme's scales have.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SAMEBITS_HD decltype(auto) with_scale(Scheme scheme, Body body) {
  if (scheme == Scheme::kMxfp8) return body(arith::E8M0{});
  return body(float{});
}

SAMEBITS_HD float load_float(const void* data, DType dtype, std::int64_t index) {
  return with_float(dtype, [&](auto type) {
    return arith::widen(static_cast<const decltype(type)*>(data)[index]);
  });
}

SAMEBITS_HD void store_float(void* data, DType dtype, std::int64_t index, float value) {
  with_float(dtype, [&](auto type) {
    static_cast<decltype(type)*>(data)[index] = arith::narrow<decltype(type)>(value);
  });
}

}  // namespace samebits
