// The gradients of attention's keys and values, or of its queries, by persistent blocks.
//
// One warp has too few registers for a held row's two vectors and its two gradients. So each of two
// teams holds one matrix. The first works out the weights, and hands them to the second, which is a
// tile behind and works out the scores' gradients. Those weigh the first streamed matrix, and if
// keys are held the weights weigh the second.
//
// Its Products are mma.sync or wgmma. They have:
//   kStreamed      how many rows stream at a time
//   kIsWarpwise    whether one warp can skip a tile that the others take
//   publish()      for a thread whose copies have landed
//   dot_products(values, held, tile) and add_sums(totals, factors, tile), for each band
#pragma once

#include "cuda/attention/backward/epilogue.cuh"
#include "cuda/attention/backward/prepare.h"
#include "cuda/attention/backward/team_tiles.cuh"
#include "cuda/attention/fragments.cuh"

namespace samebits::gpu::attention::backward {

template <class Config, class Products, Side kSide, int kTeam>
class TeamWarp {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  using Memory = TeamMemory<kHeadSize, Products::kStreamed>;

 public:
  SAMEBITS_DEVICE TeamWarp(const Work& work, Memory& memory)
      : work_(work),
        p_(work.problem.forward),
        memory_(memory),
        item_(memory.item),
        warp_(uniform(static_cast<int>(threadIdx.x) / 32 % kTeamWarps)) {}

  SAMEBITS_DEVICE void run() {
    while (true) {
      if (kTeam == 0 && warp_ == 0) {
        const auto item = WorkItem::take<kSide>(work_);
        if (lane() == 0) memory_.item = item;
      }
      meet();
      if (item_.is_last()) return;
      Totals totals = {};
      if (item_.streamed.end > 0) stream(totals);
      store(totals);
      meet();
    }
  }

 private:
  static constexpr int kBands = Memory::kBands;
  static constexpr int kStreamed = Memory::kStreamed;
  static constexpr int kSteps = kHeadSize / kStep;
  static constexpr bool kHasTotals = kSide == kKeys || kTeam == 1;
  static constexpr bool kLoads = kTeam == (kSide == kKeys ? 1 : 0);  // as it has less to do

  using Held = Fragment[kBands][kSteps];
  using Totals = float[kBands][kHeadSize / 2];
  using Values = float[kBands][kStreamed / 2];

  SAMEBITS_DEVICE void stream(Totals& totals) const {
    const TileLoader<Config, Memory, kSide> loader(work_, memory_);
    if (kLoads) loader.load_held();
    wait_for_copies<0>();
    meet();
    Held held;
    const Fragments<Role::kDown, Memory::kHeld> own(memory_.held[kTeam]);
#pragma unroll
    for (int i = 0; i < kBands * kSteps; ++i) {
      held[i / kSteps][i % kSteps] = own((warp_ * kBands + i / kSteps) * kWarpRows, i % kSteps);
    }
    meet();

    constexpr int kAhead = Memory::kSlots - kMatrices;
    const int start = uniform(item_.first_streamed(kSide, kStreamed));
    const int tiles = uniform(item_.tiles(kSide, kStreamed));
    const auto slot = [](unsigned tile) { return tile % Memory::kSlots; };
#pragma unroll 1
    for (int tile = 0; kLoads && tile < kAhead; ++tile) loader.load(tile, start + tile * kStreamed);
#pragma unroll 1
    for (int tile = 0; tile <= tiles; ++tile) {
      const int first = start + tile * kStreamed;
      if (kLoads) wait_for_copies<kAhead - 1>();
      if (kLoads && kSide == kQueries && tile < tiles && unlikely(!is_seen_by_all(first))) {
        loader.clean(slot(tile));
      }
      if (kLoads) Products::publish();
      meet();
      if (kLoads && kSide == kKeys) loader.load(slot(tile + kAhead), first + kAhead * kStreamed);
      if (kTeam == 0 ? tile < tiles : tile > 0) {
        advance(totals, held, slot(tile - kTeam), first - kTeam * kStreamed);
      }
      if (kLoads && kSide == kQueries) {  // only now, since finding keys may wait for a table
        if (threadIdx.x == 0) memory_.spoiled[slot(tile + kAhead)] = {};
        loader.load(slot(tile + kAhead), first + kAhead * kStreamed);
      }
    }
    meet();
  }

  SAMEBITS_DEVICE bool is_seen_by_all(int first_key) const {
    return item_.seen_by_all.covers({first_key, first_key + kStreamed});
  }

  SAMEBITS_DEVICE int held_row(int band, int half) const {
    return (warp_ * kBands + band) * kWarpRows + pair_row(half);
  }

  // That of value i of a band.
  SAMEBITS_DEVICE const QueryRow& query(int slot, int band, int i) const {
    return memory_
        .queries[kSide == kKeys ? slot * kStreamed + column_of(i) : held_row(band, row_of(i))];
  }

  // Takes the held rows past the tile in `slot`, which starts at row `first`.
  SAMEBITS_DEVICE void advance(Totals& totals, Held& held, int slot, int first) const {
    bool needs_mask = !is_seen_by_all(first);
    if constexpr (kSide == kKeys) {
      constexpr int kOwn = kBands * kWarpRows;
      const int seen = memory_.queries[slot * kStreamed + lane() % kStreamed].seen;
      const int count =
          p_.span(item_.sequence, seen).within(item_.first_held + warp_ * kOwn, kOwn).size();
      if (Products::kIsWarpwise && !__any_sync(~0U, count > 0)) return;
      needs_mask = __any_sync(~0U, count < kOwn);
    }
    auto& tiles = memory_.streaming.slots[slot];
    Values values;
    Products::dot_products(values, held, tiles[kTeam]);
    if constexpr (kTeam == 1) {
      take_weights(values, slot);
    } else if (unlikely(p_.has_cap())) {
      weigh<true>(values, slot);
    } else {
      weigh<false>(values, slot);
    }
    if constexpr (kHasTotals) {
      if (unlikely(needs_mask)) mask(values, slot, first);
      add_sums(totals, values, tiles[1 - kTeam]);
    }
  }

  SAMEBITS_DEVICE float4& handed_on(int slot, int band, int i) const {
    return memory_.streaming.handed_on[slot % 2][warp_][(band * kStreamed / 2 + i) / 4][lane()];
  }

  // From scores to weights.
  template <bool kHasCap>
  SAMEBITS_DEVICE void weigh(Values& values, int slot) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int first = 0; first < kStreamed / 2; first += 4) {
        float factors[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& value = values[band][first + i];
          const float score = kHasCap ? arith::capped_score(value, p_.scale_over_cap) : value;
          value = arith::attention_power(score, p_.rate, query(slot, band, first + i).offset);
          factors[i] = kHasCap ? arith::weight_through_cap(value, score) : value;
        }
        handed_on(slot, band, first) = {factors[0], factors[1], factors[2], factors[3]};
      }
    }
  }

  // From the weights' gradients to the scores'.
  SAMEBITS_DEVICE void take_weights(Values& values, int slot) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int first = 0; first < kStreamed / 2; first += 4) {
        const auto weights = Pack<float>::load_aligned(&handed_on(slot, band, first));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& value = values[band][first + i];
          value = arith::score_gradient(weights[i], value, query(slot, band, first + i).mean);
        }
      }
    }
  }

  SAMEBITS_DEVICE void mask(Values& values, int slot, int first) const {
    const SpoiledKeys& spoiled = memory_.spoiled[slot];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kStreamed / 2; ++i) {
        const KeySpan seen = p_.span(item_.sequence, query(slot, band, i).seen);
        const int key =
            kSide == kKeys ? item_.first_held + held_row(band, row_of(i)) : first + column_of(i);
        if (!seen.has(key)) values[band][i] = 0.0F;
        // One NaN in a row spoils all its chains.
        if (kSide == kQueries && (i == 0 || i == 2) && unlikely(spoiled.any()) &&
            spoiled.any_of(seen.within(first, kStreamed))) {
          values[band][i] = NAN;
        }
      }
    }
    __syncwarp();
  }

  SAMEBITS_DEVICE static void add_sums(Totals& totals, const Values& values,
                                       Tile<kHeadSize, kStreamed>& tile) {
    Fragment factors[kBands][kStreamed / kStep];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kStreamed / 4; ++i) {
        factors[band][i / 4].pairs[i % 4] =
            arith::narrow_pair<T>(values[band][2 * i], values[band][2 * i + 1]).bits;
      }
    }
    Products::add_sums(totals, factors, tile);
  }

  // A key's gradient and its value's are spoiled together.
  SAMEBITS_DEVICE void store(const Totals& totals) const {
    if constexpr (kHasTotals) {
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const float addend = spoilage_of<1>(&totals[i / 2], i % 2).addend;
        if (lane() % 4 == 0) memory_.spoilage[kTeam][held_row(i / 2, i % 2)] = addend;
      }
    }
    meet();
    if constexpr (kHasTotals) {
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int row = held_row(i / 2, i % 2);
        arith::Spoilage spoilage{memory_.spoilage[1][row]};
        if (kSide == kKeys) spoilage.see(memory_.spoilage[0][row]);
        RoundedRow<T, kSide, 1 - kTeam, 1, kHeadSize>(&totals[i / 2], i % 2, spoilage, p_.scale())
            .add_to(destination<T, kSide>(work_, item_, row), p_.head_size);
      }
    }
  }

  const Work& work_;
  const AttentionProblem& p_;
  Memory& memory_;
  const WorkItem& item_;
  int warp_;
};

template <class Config, class Products, Side kSide>
__global__ void __launch_bounds__(kMatrices* kTeamThreads, 1)
    attend_backward_in_teams(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<TeamMemory<Config::kHeadSize, Products::kStreamed>*>(bytes);
  if (uniform(threadIdx.x / kTeamThreads) == 0) {
    TeamWarp<Config, Products, kSide, 0>(work, memory).run();
  } else {
    TeamWarp<Config, Products, kSide, 1>(work, memory).run();
  }
}

// A block may have kSharedMemory.
template <template <class> class Products, int kSharedMemory>
void launch_teams(const Gpu& gpu, const Work& work, Stream stream) {
  with_config(work.problem.forward, [&]<class Config>(Config) {
    constexpr int kBytes = sizeof(TeamMemory<Config::kHeadSize, Products<Config>::kStreamed>);
    static_assert(kBytes <= kSharedMemory);
    for (const auto kernel : {attend_backward_in_teams<Config, Products<Config>, kKeys>,
                              attend_backward_in_teams<Config, Products<Config>, kQueries>}) {
      launch_kernel(gpu, kOp,
                    {.kernel = reinterpret_cast<const void*>(kernel),
                     .blocks = gpu.multiprocessors,
                     .threads = kMatrices * kTeamThreads,
                     .shared_bytes = kBytes},
                    stream, work);
    }
  });
}

}  // namespace samebits::gpu::attention::backward
