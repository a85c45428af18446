#include "ops/chain_probe.h"

#include <gtest/gtest.h>

#include "arith/chain.h"
#include "core/dispatch.h"

namespace samebits {

// A tensor core that takes kProducts to a step, and keeps kBits of each.
template <class T, int kProducts, int kBits>
struct OtherCore : T {};

template <class T, int kProducts, int kBits>
struct arith::ChainRules<OtherCore<T, kProducts, kBits>> {
  static constexpr int kStep = kProducts;
  static constexpr int kAlignedBits = kBits;
  static constexpr int kKeptBits = 23;
};

namespace {

template <int kProducts, int kBits>
void product(const View& out, const ConstView& x, const ConstView& weight) {
  const std::int64_t depth = x.shape[1];
  with_half(x.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < out.count(); ++i) {
      const T* left = static_cast<const T*>(x.data) + i / out.shape[1] * depth;
      const T* right = static_cast<const T*>(weight.data) + i % out.shape[1] * depth;
      static_cast<float*>(out.data)[i] =
          arith::chain<OtherCore<T, kProducts, kBits>>(0.0F, left, 1, right, 1, depth);
    }
  });
}

TEST(ChainProbe, TellsHoppersTensorCoresFromOthers) {
  EXPECT_TRUE(has_the_cpus_chain(product<16, 25>));
  EXPECT_FALSE(has_the_cpus_chain(product<8, 24>));  // as Ampere's are reported to be
  EXPECT_FALSE(has_the_cpus_chain(product<8, 25>));
  EXPECT_FALSE(has_the_cpus_chain(product<32, 25>));
  EXPECT_FALSE(has_the_cpus_chain(product<16, 24>));
  EXPECT_FALSE(has_the_cpus_chain(product<16, 26>));
}

}  // namespace
}  // namespace samebits
