#include "tensors.h"

#include <dlfcn.h>
#include <algorithm>
#include <cstdlib>

#include "core/format.h"

namespace samebits::binding {
namespace {

Device device_of(const TorchTensor& tensor) {
  return tensor.is_cuda() ? Device::cuda(tensor.get_device_index()) : Device::cpu();
}

// Looked up at run time, so that the same build loads in a PyTorch that has no CUDA.
Stream current_stream(int device_index) {
  static const auto get = reinterpret_cast<AOTITorchError (*)(std::int32_t, void**)>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  Stream stream;
  if (get == nullptr || get(device_index, &stream.handle) != AOTI_TORCH_SUCCESS) {
    throw Error("samebits: this PyTorch has no CUDA stream; only NVIDIA GPUs are supported");
  }
  return stream;
}

void follow_thread_count() {
  static const bool is_fixed = std::getenv("SAMEBITS_NUM_THREADS") != nullptr;
  if (!is_fixed) set_num_threads(std::min<int>(torch::stable::get_num_threads(), kMaxThreads));
}

std::int32_t torch_dtype(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return aoti_torch_dtype_bfloat16();
    case DType::kFloat16:
      return aoti_torch_dtype_float16();
    case DType::kFloat8E4M3:
      return aoti_torch_dtype_float8_e4m3fn();
    case DType::kFloat8E8M0:
      return aoti_torch_dtype_uint8();
    default:
      return aoti_torch_dtype_float32();
  }
}

std::string_view python_name(ScalarType type) {
  constexpr std::pair<ScalarType, std::string_view> kNames[] = {
      {ScalarType::Double, "float64"}, {ScalarType::Long, "int64"},
      {ScalarType::Int, "int32"},      {ScalarType::Short, "int16"},
      {ScalarType::Char, "int8"},      {ScalarType::Byte, "uint8"},
      {ScalarType::Bool, "bool"},      {ScalarType::ComplexFloat, "complex64"},
      {ScalarType::Half, "fp16"},      {ScalarType::BFloat16, "bf16"},
      {ScalarType::Float, "fp32"},     {ScalarType::Float8_e4m3fn, "float8_e4m3fn"}};
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return torch::headeronly::toString(type);
}

}  // namespace

Call::Call(std::string_view op, const TorchTensor& first) : op_(op), device_(device_of(first)) {
  if (device_.type == DeviceType::kCuda) {
    stream_ = current_stream(device_.index);
  } else {
    follow_thread_count();
  }
}

DType Call::dtype(std::string_view name, ScalarType type) const {
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::Float) return DType::kFloat32;
  throw Error(formatted("{}: {} is {}; expected bf16, fp16 or fp32", op_, name, python_name(type)));
}

View Call::view(std::string_view name, const TorchTensor& tensor) const {
  return view(name, tensor, dtype(name, tensor.scalar_type()));
}

View Call::view_of_any(std::string_view name, const TorchTensor& tensor) const {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float8_e4m3fn) return view(name, tensor, DType::kFloat8E4M3);
  return type == ScalarType::Byte ? view(name, tensor, DType::kFloat8E8M0) : view(name, tensor);
}

QuantizedView Call::view(std::string_view owner, const TorchTensor& data, const TorchTensor& scale,
                         std::int64_t scheme) const {
  const auto part = [&](std::string_view name, const TorchTensor& tensor, DType dtype,
                        ScalarType type) {
    if (tensor.scalar_type() != type) {
      throw Error(formatted("{}: {}{} is {}; expected {}", op_, owner, name,
                            python_name(tensor.scalar_type()), python_name(type)));
    }
    return view(name, tensor, dtype);
  };
  const auto known = static_cast<Scheme>(scheme);
  return {part("data", data, DType::kFloat8E4M3, ScalarType::Float8_e4m3fn),
          part("scale", scale, scale_dtype(known),
               known == Scheme::kMxfp8 ? ScalarType::Byte : ScalarType::Float),
          known};
}

View Call::view(std::string_view name, const TorchTensor& tensor, DType dtype) const {
  const auto sizes = tensor.sizes();
  if (sizes.size() > Dims::kCapacity) {
    throw Error(formatted("{}: {} has {} dimensions; the most is {}", op_, name, sizes.size(),
                          Dims::kCapacity));
  }
  return {const_cast<void*>(tensor.const_data_ptr()), dtype, device_of(tensor),
          Dims(std::span(sizes.data(), sizes.size())),
          Dims(std::span(tensor.strides().data(), sizes.size()))};
}

std::optional<ConstView> Call::view(std::string_view name,
                                    const std::optional<TorchTensor>& tensor) const {
  if (!tensor || !tensor->defined()) return std::nullopt;
  return view(name, *tensor);
}

IndexView Call::indices(std::string_view name, const TorchTensor& tensor) const {
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Int && type != ScalarType::Long) {
    throw Error(formatted("{}: {} is {}; expected int32 or int64", op_, name, python_name(type)));
  }
  const View words = view(name, tensor, DType::kFloat32);
  IndexView result{static_cast<const std::int32_t*>(words.data), words.device, words.shape,
                   words.strides};
  if (type == ScalarType::Long) result.data = static_cast<const std::int64_t*>(words.data);
  return result;
}

std::optional<IndexView> Call::indices(std::string_view name, const OptionalTensor& tensor) const {
  if (!tensor || !tensor->defined()) return std::nullopt;
  return indices(name, *tensor);
}

std::span<std::int64_t> Call::integers(std::string_view name, const TorchTensor& tensor) const {
  const View words = view(name, tensor, DType::kFloat32);
  if (tensor.scalar_type() != ScalarType::Long || !words.is_contiguous() ||
      words.device != device_) {
    throw Error(formatted("{}: {} must be contiguous int64 on {}", op_, name, to_string(device_)));
  }
  return {static_cast<std::int64_t*>(tensor.mutable_data_ptr()),
          static_cast<std::size_t>(words.count())};
}

ExactSums Call::sums(const TorchTensor& values, const TorchTensor& overflow,
                     std::int64_t unit_exponent) const {
  const auto flag = integers("overflow", overflow);
  return {integers("sums", values).data(), flag.size() == 1 ? flag.data() : nullptr, device_,
          view("sums", values, DType::kFloat32).shape,
          static_cast<int>(std::clamp<std::int64_t>(unit_exponent, -1000, 1000))};
}

TorchTensor Call::empty(const Dims& shape, std::int32_t type, std::string_view type_name) const {
  const Dims strides = contiguous_strides(shape);
  const bool on_gpu = device_.type == DeviceType::kCuda;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          shape.size(), shape.begin(), strides.begin(), type,
          on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
          on_gpu ? device_.index : -1, &handle) != AOTI_TORCH_SUCCESS) {
    // Tools that shrink a batch until it fits look for " out of memory.".
    throw Error(ErrorCode::kOutOfMemory,
                formatted("{}: out of memory. A tensor of {} {} does not fit on {}", op_, type_name,
                          to_string(shape), to_string(device_)));
  }
  return TorchTensor(handle);
}

Call::Result Call::allocate(const Dims& shape, DType dtype) const {
  const TorchTensor tensor = empty(shape, torch_dtype(dtype), to_string(dtype));
  return {tensor, {tensor.mutable_data_ptr(), dtype, device_, shape}};
}

std::span<std::byte> Call::workspace(std::int64_t bytes) {
  if (bytes == 0) return {};
  const Result memory = allocate({bytes}, DType::kFloat8E4M3);
  workspace_ = memory.tensor;
  return {static_cast<std::byte*>(memory.view.data), static_cast<std::size_t>(bytes)};
}

}  // namespace samebits::binding
