#include "cli/training_trial.h"

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "cli/digest.h"
#include "cli/seeded.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr std::int64_t kOutputs = 144;
constexpr std::int64_t kInputs = 264;
// The weight, and then the bias.
constexpr std::int64_t kValues = kOutputs * (kInputs + 1);
constexpr std::array kLengths = {70, 1, 200, 33, 64};
constexpr int kSteps = 3;

// Each replica works out the gradients of its own sequences, and updates its own slice.
class Replica {
 public:
  Replica(Group& group, const TrainingLayout& layout) : group_(group), layout_(layout) {
    for (int i = group.rank(); i < std::ssize(kLengths); i += group.world_size()) own_.push_back(i);
    if (layout.is_reversed) std::ranges::reverse(own_);
  }

  std::string train() {
    const std::int64_t size = kValues / group_.world_size();
    const View slice = values_.narrow(0, group_.rank() * size, size);
    const AdamWState state{zeros({size}), zeros({size}), zeros({size})};
    for (int step = 1; step <= kSteps; ++step) {
      const ExactSums sums = zero_sums(kValues);
      for (std::size_t first = 0; first < own_.size(); first += layout_.micro_batch) {
        const std::size_t count = std::min<std::size_t>(layout_.micro_batch, own_.size() - first);
        add_gradients(sums, std::span(own_).subspan(first, count));
      }
      const ExactSums total = zero_sums(size);
      group_.reduce_scatter_integers({total.data, std::size_t(size)}, {sums.data, kValues},
                                     stream());
      const View gradient = zeros({size}, kBf16);
      read_sums(gradient, total, stream());
      adamw(slice, gradient, state, stream(), {.step = step, .learning_rate = 0x1p-7});
      group_.all_gather(values_, slice, stream());
    }
    return digest_of({Tensor::copy_of(values_, Device::cpu(), stream())});
  }

 private:
  Stream stream() const { return group_.stream(); }

  // Freeing memory could wait for a rank that is waiting for this one, so all is kept.
  View place(const ConstView& source) {
    return kept_.emplace_back(Tensor::copy_of(source, group_.device(), stream()));
  }

  View zeros(const Dims& shape, DType dtype = DType::kFloat32) {
    Tensor host(shape, dtype);
    std::ranges::fill(host.bytes(), std::byte{});
    return place(host);
  }

  ExactSums zero_sums(std::int64_t count) {
    auto* words = static_cast<std::int64_t*>(zeros({count + 1, 2}).data);
    return {words, words + count, group_.device(), {count}};
  }

  IndexView indices(const std::vector<std::int32_t>& values, const Dims& shape) {
    const View words = place({values.data(), DType::kFloat32, Device::cpu(), shape});
    return {static_cast<const std::int32_t*>(words.data), words.device, shape};
  }

  // The loss is half the sum of the results' squares, so they are their own gradient.
  void add_gradients(const ExactSums& sums, std::span<const int> batch) {
    std::vector<std::int32_t> starts, ends, targets;
    for (const int sequence : batch) {
      targets.insert(targets.end(), layout_.padding, -1);
      starts.push_back(static_cast<int>(targets.size()));
      targets.insert(targets.end(), kLengths[sequence], 0);
      ends.push_back(static_cast<int>(targets.size()));
    }
    const Dims spans{1, std::ssize(batch)};
    const std::int64_t rows = std::ssize(targets);
    Tensor host = seeded({rows, kInputs}, kBf16, 0, 0);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const View own = host.view().narrow(0, starts[i], kLengths[batch[i]]);
      copy(own, seeded(own.shape, kBf16, 2 + batch[i], 0), {});
    }
    const View x = place(host);
    const View y = zeros({rows, kOutputs}, kBf16);
    linear(y, x, ConstView{values_.data, kBf16, x.device, {kOutputs, kInputs}}, stream(),
           {.bias = values_.narrow(0, kOutputs * kInputs, kOutputs)});
    add_products({sums.data, sums.overflow, x.device, {1, kOutputs, kInputs}}, y, x,
                 indices(starts, spans), indices(ends, spans), stream());
    add_rows({sums.data + kOutputs * kInputs, sums.overflow, x.device, {1, kOutputs}}, y, stream(),
             {.targets = indices(targets, {rows})});
  }

  Group& group_;
  const TrainingLayout& layout_;
  std::vector<int> own_;
  std::deque<Tensor> kept_;
  View values_ = place(seeded({kValues}, kBf16, 1, -5));
};

}  // namespace

std::string trained_digest(const TrainingLayout& layout, std::span<const Device> replicas) {
  std::vector<std::string> digests(replicas.size());
  launch_on([&](Group& group) { digests[group.rank()] = Replica(group, layout).train(); }, replicas,
            {.heap_size = 1 << 17});
  const bool agree = std::ranges::count(digests, digests.front()) == std::ssize(digests);
  return agree ? digests.front() : "replicas that disagree";
}

}  // namespace samebits::cli
