// Many collectives in a row, of random kinds and sizes, by ranks that are delayed at random.
#include <cmath>

#include "core/format.h"
#include "cpp/ranks.h"

namespace samebits::test {
namespace {

constexpr int kRounds = 10'000;
constexpr int kWorld = 4;

// A round takes a random stretch of one of these, so no two have the same inputs.
struct Pool {
  Pool(DType dtype, std::int64_t count) {
    const Addends addends(static_cast<unsigned>(dtype), kWorld, {count}, dtype);
    for (int rank = 0; rank < kWorld; ++rank) parts.push_back(addends.of(rank));
    for (const DType accumulate : {dtype, DType::kFloat32}) {
      sums.push_back(addends.padded_sum(accumulate));
    }
  }

  std::vector<Tensor> parts;
  std::vector<Tensor> sums;  // in its own type, and in fp32
};

// One rank. It looks at its results only when their room is full, so that a GPU's queue gets deep.
class Rounds {
 public:
  Rounds(Group& group, const std::vector<Pool>& pools, std::int64_t room)
      : group_(group),
        pools_(pools),
        own_(group.rank()),
        results_({room}, DType::kFloat8E4M3, group.device()),
        ballast_({kLongestDelay + 1, 8}, DType::kFloat32, group.device()) {
    for (const Pool& pool : pools) {
      const ConstView part = pool.parts[group.rank()];
      inputs_.push_back(Tensor::copy_of(part, group.device()));
      inputs_.push_back(group.empty(part.shape, part.dtype));
      copy(inputs_.back(), part, group.stream());
    }
  }

  void run(int round) {
    const std::size_t which = shared_() % pools_.size();
    const Pool& pool = pools_[which];
    const std::int64_t most = pool.parts[0].view().count() / 2;
    std::int64_t count = std::llround(std::pow(most, static_cast<double>(shared_() % 1001) / 1000));
    auto first = static_cast<std::int64_t>(shared_() % most);
    if (shared_() % 2 == 0) {  // as a rank needs it to be, to lend its input
      count -= count % (8 * kWorld);
      first -= first % 8;
    }
    const ConstView x = inputs_[2 * which + own_() % 2].view().narrow(0, first, count);
    const bool widens = shared_() % 4 == 0;
    const ReduceOptions options{widens ? DType::kFloat32 : x.dtype};
    const ConstView sum = pool.sums[widens ? 1 : 0].view().narrow(0, first, count);
    if (own_() % 4 == 0) delay();

    const auto kind = shared_() % 3;
    if (kind == 0) {
      const View out = take(count, x.dtype);
      group_.all_reduce(out, x, group_.stream(), options);
      expect(round, out, sum);
    } else if (kind == 1) {
      const View out = take(rows_per_rank(count, kWorld), x.dtype);
      group_.reduce_scatter(out, x, group_.stream(), options);
      const std::int64_t start = std::min(group_.rank() * out.count(), count);
      expect(round, out, sum.narrow(0, start, std::min(out.count(), count - start)));
    } else {
      const View out = take(count * kWorld, x.dtype);
      group_.all_gather(out, x, group_.stream());
      for (int peer = 0; peer < kWorld; ++peer) {
        expect(round, out.narrow(0, peer * count, count),
               pool.parts[peer].view().narrow(0, first, count));
      }
    }
  }

  void check() {
    group_.synchronize();
    const Tensor all = Tensor::copy_of(results_.view().narrow(0, 0, used_), {}, group_.stream());
    for (const auto& [round, offset, wanted] : expected_) {
      const void* found = static_cast<const std::byte*>(all.view().data) + offset;
      if (wanted.count() > 0 && std::memcmp(found, wanted.data, wanted.bytes()) != 0) {
        ADD_FAILURE() << formatted("round {} is wrong on rank {}", round, group_.rank());
        break;
      }
    }
    expected_.clear();
    used_ = 0;
  }

 private:
  static constexpr int kLongestDelay = 200;

  struct Expected {
    int round;
    std::int64_t offset;
    ConstView values;
  };

  // On a GPU it is the stream that has to be late: one thread sums about this many microseconds.
  void delay() {
    const auto length = static_cast<std::int64_t>(1 + own_() % kLongestDelay);
    if (group_.device().type == DeviceType::kCpu) {
      return std::this_thread::sleep_for(std::chrono::microseconds(length));
    }
    sum_parts({ballast_.view().data, DType::kFloat32, group_.device(), {8}},
              ballast_.view().narrow(0, 1, length), group_.stream());
  }

  // At a random alignment.
  View take(std::int64_t count, DType dtype) {
    if (used_ + count * size_of(dtype) + 32 > results_.view().count()) check();
    used_ += -used_ & 15;
    if (own_() % 4 == 0) used_ += size_of(dtype) * static_cast<int>(own_() % 4);
    const View view{start() + used_, dtype, group_.device(), {count}};
    used_ += view.bytes();
    return view;
  }

  void expect(int round, const View& out, const ConstView& values) {
    expected_.push_back({round, static_cast<std::byte*>(out.data) - start(), values});
  }

  std::byte* start() { return static_cast<std::byte*>(results_.view().data); }

  Group& group_;
  const std::vector<Pool>& pools_;
  std::mt19937 shared_{1000};  // draws the same on every rank
  std::mt19937 own_;
  std::vector<Tensor> inputs_;  // each pool's outside the heap, and in it
  Tensor results_;
  Tensor ballast_;
  std::int64_t used_ = 0;
  std::vector<Expected> expected_;
};

class Stress : public OnTarget {};

TEST_P(Stress, TenThousandRoundsAreExact) {
  // The largest messages take two shots, and are lent.
  const std::int64_t count = device().type == DeviceType::kCpu ? 1 << 17 : 1 << 21;
  std::vector<Pool> pools;
  for (const DType dtype : kFloats) pools.emplace_back(dtype, count);
  const SeveralChannels channels;
  join(
      [&](Group& group) {
        Rounds rounds(group, pools, 16 * count);
        for (int round = 0; round < kRounds; ++round) rounds.run(round);
        rounds.check();
      },
      kWorld, {.device = device(), .heap_size = 48 * count, .holds_tensors = true});
}

SAMEBITS_RUN_ON(Stress, both_devices());

}  // namespace
}  // namespace samebits::test
