// What the Python tests cannot see: the edges of a pool and of a workspace.
#include "cpp/support.h"

namespace samebits::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr std::int64_t kTokens = 40;
constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kSize = 24;
constexpr std::int64_t kChannels = kHeads * kSize;
// The pools have a state on each side of these.
constexpr std::int64_t kStates = 3;

class LinearAttention : public OnTarget {
 protected:
  struct Layer {
    Tensor out;
    Tensor recent;
    Tensor states;
  };

  static Tensor random(unsigned seed, const Dims& shape, DType dtype = kBf16) {
    std::mt19937 generator(seed);
    return upload(random_tensor(generator, shape, dtype));
  }

  static Layer fresh() {
    return {poisoned({kTokens, kHeads, kSize}, kBf16, device()),
            random(1, {kStates + 2, kWidestConvolution - 1, kChannels}),
            random(2, {kStates + 2, kHeads, kSize, kSize}, DType::kFloat32)};
  }

  // The convolution, and then the rule with its result as q, k and v.
  static void run(Layer& layer, const std::vector<std::int32_t>& offsets,
                  const std::vector<std::int32_t>& slots, std::int64_t missing_bytes = 0) {
    const Numbers starts(offsets, device());
    const Numbers chosen(slots, device());
    const Sequences sequences{.offsets = starts.view(), .slots = chosen.view()};
    const Tensor x = random(3, {kTokens, kChannels});
    const Tensor weight = random(4, {kChannels, kWidestConvolution});
    Tensor mixed = poisoned({kTokens, kChannels}, kBf16, device());
    short_convolution(mixed, x, weight, {}, {sequences, layer.recent.view().narrow(0, 1, kStates)});

    const ConstView heads{mixed.view().data, kBf16, device(), {kTokens, kHeads, kSize}};
    const Tensor gate = random(5, {kTokens, kHeads});
    const Tensor rate = random(6, {kHeads});
    const DeltaRuleInputs inputs{heads, heads, heads, gate, gate};
    const std::int64_t bytes = gated_delta_rule_workspace_bytes(inputs) - missing_bytes;
    Tensor memory = poisoned({bytes}, DType::kFloat8E4M3, device());
    const View pool = layer.states.view().narrow(0, 1, kStates);
    gated_delta_rule(
        layer.out, inputs, {},
        {.sequences = sequences,
         .normalize = true,
         .gates = DeltaGates{rate, rate},
         .initial_state = pool,
         .final_state = pool,
         .workspace = {static_cast<std::byte*>(memory.view().data), std::size_t(bytes)}});
  }
};

TEST_P(LinearAttention, SequenceThatIsContinuedFromItsSlotHasTheBitsOfTheWhole) {
  Layer whole = fresh();
  run(whole, {0, kTokens}, {2});
  for (const std::int32_t cut : {1, 2, 17, 39}) {
    Layer parts = fresh();
    run(parts, {0, cut}, {2});
    run(parts, {cut, kTokens}, {2});
    const auto rest = [&](Layer& of) { return of.out.view().narrow(0, cut, kTokens - cut); };
    EXPECT_TRUE(same_bits(rest(parts), rest(whole)));
    EXPECT_TRUE(same_bits(parts.recent, whole.recent));
    EXPECT_TRUE(same_bits(parts.states, whole.states));
  }
  EXPECT_FALSE(same_bits(whole.states, fresh().states));
}

TEST_P(LinearAttention, BadIndicesAreRefusedOrStayInsideThePool) {
  Layer layer = fresh();
  const auto bad_slot = [&] { run(layer, {0, 9, kTokens}, {kStates, -1}); };
  const auto bad_offsets = [&] { run(layer, {-5, 30, 7, 1 << 30}, {-1, -1, -1}); };
  if (device() == Device::cpu()) {
    EXPECT_TRUE(refuses(bad_slot, "slots has 3, but there are 3 states"));
    EXPECT_TRUE(refuses(bad_offsets, "offset 0 of the sequences is -5"));
  } else {
    bad_slot();
    bad_offsets();
  }
  EXPECT_TRUE(same_bits(layer.recent, fresh().recent));
  EXPECT_TRUE(same_bits(layer.states, fresh().states));
}

TEST_P(LinearAttention, ShortWorkspaceIsRefused) {
  Layer layer = fresh();
  EXPECT_TRUE(refuses([&] { run(layer, {0, kTokens}, {0}, 16); }, "workspace"));
}

SAMEBITS_RUN_ON(LinearAttention, both_devices());

}  // namespace
}  // namespace samebits::test
