// A row-parallel layer on four ranks gives the bits of the same layer on one.
#include <samebits/samebits.h>

#include <cmath>
#include <cstring>
#include <iostream>
#include <vector>

namespace sb = samebits;

constexpr std::int64_t kM = 8, kN = 64, kK = 512, kShards = 8;
constexpr int kWorld = 4;
constexpr sb::DType kType = sb::DType::kBFloat16;

sb::Tensor waves(const sb::Dims& shape, sb::Device device) {
  std::vector<float> values(sb::element_count(shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  sb::Tensor rounded(shape, kType);
  sb::scalar::convert(rounded, {values.data(), sb::DType::kFloat32, sb::Device::cpu(), shape});
  return sb::Tensor::copy_of(rounded, device);
}

int main() {
  const sb::Device device = sb::devices().back();  // a GPU if there is one
  const sb::Tensor x = waves({kM, kK}, device);
  const sb::Tensor weight = waves({kN, kK}, device);

  sb::Tensor alone({kM, kN}, kType, device);
  sb::linear(alone, x, weight, sb::Stream{}, {.shards = kShards});

  sb::Tensor together({kM, kN}, kType, device);
  const auto rank = [&](sb::Group& group) {
    const std::int64_t k = kK / kWorld;
    const std::int64_t rows = kM / kWorld;
    const sb::View out = together.view().narrow(0, group.rank() * rows, rows);
    const sb::ConstView own_x = x.view().narrow(1, group.rank() * k, k);
    const sb::ConstView own_weight = weight.view().narrow(1, group.rank() * k, k);
    sb::Tensor workspace(
        {group.linear_reduce_scatter_workspace_bytes(out, own_x, own_weight, kShards)},
        sb::DType::kFloat8E4M3, device);
    group.linear_reduce_scatter(out, own_x, own_weight, kShards, group.stream(),
                                {.workspace = workspace.bytes()});
    group.synchronize();  // before `workspace` goes
  };
  sb::launch(rank, kWorld, {.device = device});

  const sb::Tensor a = sb::Tensor::copy_of(alone, sb::Device::cpu());
  const sb::Tensor b = sb::Tensor::copy_of(together, sb::Device::cpu());
  const bool same = std::memcmp(a.view().data, b.view().data, a.view().bytes()) == 0;
  std::cout << "1 rank and " << kWorld << " ranks on " << sb::to_string(device) << ": "
            << (same ? "the same bits" : "different bits") << '\n';
  return same ? 0 : 1;
}
