// A C face on the shared library for bridge.py, with the switches that the public API leaves out.
#include <fmt/ranges.h>

#include <string>

#include "core/attempt.h"
#include "core/format.h"
#include "cpu/targets.h"
#include "samebits/samebits.h"

namespace {

using namespace samebits;

struct CView {
  void* data;
  int dtype;
  int cuda_index;  // or -1
  int rank;
  std::int64_t shape[Dims::kCapacity];
  std::int64_t strides[Dims::kCapacity];
};

View view(const CView* c) {
  return {c->data, static_cast<DType>(c->dtype),
          c->cuda_index < 0 ? Device::cpu() : Device::cuda(c->cuda_index),
          Dims(std::span(c->shape, c->rank)), Dims(std::span(c->strides, c->rank))};
}

std::optional<ConstView> optional_view(const CView* c) {
  return c == nullptr ? std::nullopt : std::optional<ConstView>(view(c));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* bridge_instruction_sets() {
  static const std::string names = formatted("{}", fmt::join(cpu::instruction_sets(), " "));
  return names.c_str();
}

int bridge_gpu_count() { return static_cast<int>(devices().size()) - 1; }

const char* bridge_instruction_set() {
  static std::string name;
  return (name = device_info(Device::cpu()).instruction_set).c_str();
}

const char* bridge_force_instruction_set(const char* name) {
  return attempt([&] { cpu::force_instruction_set(name); });
}

const char* bridge_linear(const CView* out, const CView* x, const CView* weight, const CView* bias,
                          int shards, void* stream) {
  return attempt(
      [&] { linear(view(out), view(x), view(weight), {stream}, {optional_view(bias), shards}); });
}

const char* bridge_rms_norm(const CView* out, const CView* x, const CView* weight, float eps,
                            void* stream) {
  return attempt([&] { rms_norm(view(out), view(x), {stream}, {optional_view(weight), eps}); });
}

const char* bridge_convert(const CView* to, const CView* from) {
  return attempt([&] { scalar::convert(view(to), view(from)); });
}
}
#pragma GCC visibility pop
