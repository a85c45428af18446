#include "cpu/targets.h"

#include <fmt/ranges.h>

#include "core/fail.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/targets.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {
namespace {

HWY_EXPORT(target_name);

const std::vector<std::int64_t>& targets() {
  static const std::vector<std::int64_t> found = hwy::SupportedAndGeneratedTargets();
  return found;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const std::int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

std::string instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

void force_instruction_set(std::string_view name) {
  if (name.empty()) return hwy::SetSupportedTargetsForTest(0);
  for (const std::int64_t target : targets()) {
    if (name == hwy::TargetName(target)) return hwy::SetSupportedTargetsForTest(target);
  }
  fail("cpu", "no kernels for {}; there are {}", name, fmt::join(instruction_sets(), ", "));
}

}  // namespace samebits::cpu
#endif
