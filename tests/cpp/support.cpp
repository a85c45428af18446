#include "cpp/support.h"
#include "core/format.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "cpu/targets.h"

#ifdef SAMEBITS_WITH_CUDA
#include "cuda/gemm.h"
#endif

namespace samebits::test {

void OnTarget::SetUp() {
  if (device().type == DeviceType::kCpu) {
    cpu::force_instruction_set(GetParam());
    ASSERT_EQ(device_info(device()).instruction_set, GetParam());
  } else if (devices().size() == 1) {
    ASSERT_EQ(std::getenv("SAMEBITS_REQUIRE_GPU"), nullptr) << "there is no GPU";
    GTEST_SKIP() << "there is no GPU";
  }
}

void OnTarget::TearDown() { cpu::force_instruction_set(""); }

std::vector<std::string> cpu_targets() { return cpu::instruction_sets(); }

std::vector<std::string> every_target() {
  std::vector<std::string> targets = cpu_targets();
  targets.emplace_back("cuda");
  return targets;
}

std::vector<std::string> both_devices() { return {cpu_targets().front(), "cuda"}; }

void for_each_plan([[maybe_unused]] Device device, const std::function<void()>& check) {
#ifdef SAMEBITS_WITH_CUDA
  static std::size_t index;
  static std::size_t count;
  static std::string described;
  if (device.type == DeviceType::kCuda) {
    gpu::override_plans([](const gpu::Gpu& gpu, const GemmProblem& problem) {
      const auto plans = gpu::candidate_plans(gpu, problem);
      count = plans.size();
      const gpu::GemmPlan& plan = plans.at(index);
      described =
          formatted("kernel {}, width {}, {} consumers, cluster {} x {}, split {}, swapped {}",
                    static_cast<int>(plan.kernel), plan.width, plan.consumers, plan.cluster_m,
                    plan.cluster_n, plan.split, plan.swapped);
      return plan;
    });
    for (index = 0, count = 1; index < count && !testing::Test::HasFailure(); ++index) check();
    gpu::override_plans(nullptr);
    EXPECT_FALSE(testing::Test::HasFailure()) << "the last plan was: " << described;
    return;
  }
#endif
  check();
}

Tensor random_tensor(std::mt19937& random, const Dims& shape, DType dtype, Values values) {
  const int least = dtype == DType::kFloat16 ? -14 : -126;
  const auto between = [&](int low, int high) {
    return low + static_cast<int>(random() % (high - low + 1));
  };
  const int tiny = random() % 2 == 0 ? least : least / 2;
  std::vector<float> floats(element_count(shape));
  for (float& value : floats) {
    value = std::ldexp(static_cast<float>(between(-(1 << 24) + 1, (1 << 24) - 1)), -23);
    if (values == Values::kWide) value = std::ldexp(value, between(least - 8, -least));
    if (values == Values::kTiny) value = std::ldexp(value, tiny + between(-8, 8));
    if (values == Values::kSpecial && random() % 4 == 0) {
      const std::array specials = {0.0F, -0.0F, INFINITY, -INFINITY, NAN};
      value = specials[random() % (random() % 64 == 0 ? 5 : 2)];
    }
  }
  return tensor_of(floats, shape, dtype);
}

Tensor tensor_of(const std::vector<float>& values, const Dims& shape, DType dtype) {
  Tensor tensor(shape, dtype);
  scalar::convert(tensor, {values.data(), DType::kFloat32, Device::cpu(), shape});
  return tensor;
}

std::vector<float> floats_of(const ConstView& view) {
  std::vector<float> values(view.count());
  scalar::convert({values.data(), DType::kFloat32, Device::cpu(), view.shape},
                  Tensor::copy_of(view, Device::cpu()));
  return values;
}

Tensor poisoned(const Dims& shape, DType dtype, Device device) {
  const std::vector<unsigned char> bytes(element_count(shape) * size_of(dtype), 0xFF);
  return Tensor::copy_of({bytes.data(), dtype, Device::cpu(), shape}, device);
}

Placed place(const ConstView& source, const Dims& strides, std::int64_t offset, Device device) {
  const auto position = [&](std::int64_t index) {
    std::int64_t at = offset;
    for (int dim = source.rank() - 1; dim >= 0; --dim) {
      at += index % source.shape[dim] * strides[dim];
      index /= source.shape[dim];
    }
    return at;
  };
  const std::int64_t size = size_of(source.dtype);
  const std::int64_t count = source.count();
  Tensor host = poisoned({count == 0 ? offset + 1 : position(count - 1) + 1}, source.dtype);
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<char*>(host.view().data) + position(i) * size,
                static_cast<const char*>(source.data) + i * size, size);
  }
  Tensor memory = Tensor::copy_of(host, device);
  const View view{static_cast<char*>(memory.view().data) + offset * size, source.dtype, device,
                  source.shape, strides};
  return {std::move(memory), view};
}

QuantizedTensor QuantizedTensor::blank(const Dims& shape, Scheme scheme, Device device) {
  const Tensor scale = scheme == Scheme::kStatic
                           ? tensor_of({0.3F}, {}, DType::kFloat32)
                           : poisoned(scale_shape(shape, scheme), scale_dtype(scheme));
  return {poisoned(shape, DType::kFloat8E4M3, device), Tensor::copy_of(scale, device), scheme};
}

QuantizedTensor QuantizedTensor::of(const ConstView& x, Scheme scheme) {
  QuantizedTensor result = blank(x.shape, scheme);
  scalar::quantize(result.view(), x);
  return result;
}

QuantizedTensor QuantizedTensor::on(Device device) const {
  return {Tensor::copy_of(data, device), Tensor::copy_of(scale, device), scheme};
}

testing::AssertionResult same_bits(const QuantizedTensor& actual, const QuantizedTensor& expected) {
  const auto scales = same_bits(actual.scale, expected.scale);
  return scales ? same_bits(actual.data, expected.data) : scales;
}

testing::AssertionResult same_bits(const ConstView& actual, const ConstView& expected) {
  if (actual.shape != expected.shape || actual.dtype != expected.dtype) {
    return testing::AssertionFailure() << "the shapes or dtypes differ";
  }
  const Tensor copies[] = {Tensor::copy_of(actual, Device::cpu()),
                           Tensor::copy_of(expected, Device::cpu())};
  const std::int64_t size = size_of(actual.dtype);
  const auto* first = static_cast<const char*>(copies[0].view().data);
  const auto* second = static_cast<const char*>(copies[1].view().data);
  const std::int64_t index =
      (std::mismatch(first, first + actual.bytes(), second).first - first) / size;
  if (index == actual.count()) return testing::AssertionSuccess();
  std::uint32_t got = 0;
  std::uint32_t wanted = 0;
  std::memcpy(&got, first + index * size, size);
  std::memcpy(&wanted, second + index * size, size);
  return testing::AssertionFailure()
         << (testing::Message() << "element " << index << " of " << to_string(actual.dtype)
                                << to_string(actual.shape) << " is " << std::hex << got << ", not "
                                << wanted);
}

testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words) {
  try {
    call();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace samebits::test
