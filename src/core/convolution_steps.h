// The short convolution and its gradients. Each step has `items()` that do not depend on one
// another, and a thread of either device runs one: some tokens of kChannels channels of type T.
#pragma once

#include <cstring>

#include "arith/delta_rule.h"
#include "core/sequences.h"

namespace samebits {

struct Convolution {
  static constexpr int kChannels = 8;
  static constexpr int kTaps = kWidestConvolution;
  using Wide = arith::Values<kChannels>;

  SequenceLayout sequences;
  Vectors x;
  Vectors state;  // a slot is a token, and an earlier input a head
  Matrix<const void> weight;
  int channels = 0;
  int width = 0;
  int tile = 1;  // the tokens of an item

  SAMEBITS_HD int tiles() const { return ceil_div(sequences.tokens(), tile); }
  SAMEBITS_HD std::int64_t items() const { return std::int64_t{tiles()} * (channels / kChannels); }

  // An item's view of the problem, from within one sequence at a time. A position counts from that
  // sequence's start, so the state holds negative ones.
  template <class T>
  class Cursor {
   public:
    struct alignas(16) Row {
      T of[kChannels];

      SAMEBITS_HD Wide widened() const {
        return Wide::from([&](int i) { return arith::widen(of[i]); });
      }
      SAMEBITS_HD static Row narrowed(const Wide& values) {
        Row row;
        SAMEBITS_UNROLL
        for (int i = 0; i < kChannels; ++i) row.of[i] = arith::narrow<T>(values[i]);
        return row;
      }
    };

    SAMEBITS_HD Cursor(const Convolution& p, std::int64_t item)
        : p_(p),
          channel_(static_cast<int>(item % (p.channels / kChannels)) * kChannels),
          index_(static_cast<int>(item / (p.channels / kChannels))) {
      const T* own = static_cast<const T*>(p.weight.data) + p.weight.at(channel_, 0);
      if (p.width != kTaps || p.weight.row_stride != kTaps || p.weight.column_stride != 1 ||
          !is_aligned(own, alignof(Row))) {
        take_weights(
            [&](int i, int lag) { return own[p.weight.at(i, greater(p.width - 1 - lag, 0))]; });
        return;
      }
      // In decode, reading them one at a time would be most of the work.
      Row rows[kTaps];
      SAMEBITS_UNROLL
      for (int i = 0; i < kTaps; ++i) copy(rows[i], reinterpret_cast<const Row*>(own)[i]);
      take_weights([&](int i, int lag) {
        const int place = i * kTaps + kTaps - 1 - lag;
        return rows[place / kChannels].of[place % kChannels];
      });
    }

    SAMEBITS_HD int channel() const { return channel_; }
    SAMEBITS_HD int index() const { return index_; }
    SAMEBITS_HD int sequence() const { return sequence_; }
    SAMEBITS_HD RowRange range() const { return range_; }
    SAMEBITS_HD RowRange tokens() const {
      return {index_ * p_.tile, lesser((index_ + 1) * p_.tile, p_.sequences.tokens())};
    }

    SAMEBITS_HD void enter(int sequence) {
      sequence_ = sequence;
      range_ = p_.sequences.range(sequence);
      first_slot_ = p_.state.data == nullptr ? -1 : p_.sequences.first_slot(sequence);
    }

    // Enters a token's sequence, if it has one.
    SAMEBITS_HD bool seek(int token) {
      const auto is_inside = [&] { return token >= range_.first && token < range_.end; };
      if (!is_inside() && p_.sequences.has(token)) enter(p_.sequences.sequence_of(token));
      return is_inside();
    }

    SAMEBITS_HD Row load(const Vectors& rows, int token, int head = 0) const {
      Row row;
      copy(row, *place(rows, token, head));
      return row;
    }
    SAMEBITS_HD void store(const Vectors& rows, int token, int head, const Row& row) const {
      copy(*place(rows, token, head), row);
    }

    SAMEBITS_HD Row input(int position) const {
      if (position >= 0) return load(p_.x, range_.first + position);
      return first_slot_ < 0 ? Row{} : load(p_.state, first_slot_, p_.width - 1 + position);
    }

    // One chain of FMAs over term(lag), from the greatest lag down.
    template <class Term>
    SAMEBITS_HD Wide weighted_sum(Term term) const {
      Row rows[kTaps];
      SAMEBITS_UNROLL
      for (int lag = 0; lag < kTaps; ++lag) rows[lag] = lag < p_.width ? term(lag) : Row{};
      Wide sum{};
      SAMEBITS_UNROLL
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        if (lag >= p_.width) continue;
        const Wide values = rows[lag].widened();
        sum = Wide::from([&](int i) { return fmaf(weights_[lag][i], values[i], sum[i]); });
      }
      return sum;
    }

    // Rounded to T, as transformers has it.
    SAMEBITS_HD Wide before_activation(int position) const {
      return Row::narrowed(weighted_sum([&](int lag) { return input(position - lag); })).widened();
    }

   private:
    template <class Weight>
    SAMEBITS_HD void take_weights(Weight weight) {
      SAMEBITS_UNROLL
      for (int lag = 0; lag < kTaps; ++lag) {
        weights_[lag] = Wide::from([&](int i) { return arith::widen(weight(i, lag)); });
      }
    }

    SAMEBITS_HD Row* place(const Vectors& rows, int token, int head) const {
      const std::int64_t offset = std::int64_t{token} * rows.token_stride + head * rows.head_stride;
      return reinterpret_cast<Row*>(static_cast<T*>(rows.data) + channel_ + offset);
    }

    // The GPU would copy a struct value by value.
    SAMEBITS_HD static void copy(Row& to, const Row& from) {
#ifdef __CUDA_ARCH__
#pragma unroll
      for (int i = 0; i < sizeof(Row) / sizeof(uint4); ++i) {
        reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
      }
#else
      std::memcpy(&to, &from, sizeof(Row));
#endif
    }

    const Convolution& p_;
    int channel_;
    int index_;
    Wide weights_[kTaps];
    int sequence_ = 0;
    RowRange range_;
    int first_slot_ = -1;
  };
};

struct ConvolutionStep : Convolution {
  Vectors out = {};

  // The item that has a sequence's first token takes all those that read its state, and only then
  // writes the new state.
  template <class T>
  SAMEBITS_HD void run(std::int64_t item) const {
    using Row = typename Cursor<T>::Row;
    Cursor<T> at(*this, item);
    for (int token = at.tokens().first; token < at.tokens().end; ++token) {
      if (!at.seek(token)) {
        at.store(out, token, 0, {});
        continue;
      }
      const RowRange range = at.range();
      const int position = token - range.first;
      if (position > 0 && position < width - 1) continue;
      const int end = position == 0 ? lesser(width - 1, range.size()) : position + 1;
      SAMEBITS_NO_UNROLL
      for (int i = position; i < end; ++i) {
        at.store(out, range.first + i, 0, Row::narrowed(silu<T>(at.before_activation(i))));
      }
      if (position > 0 || state.data == nullptr) continue;
      const int slot = sequences.slot(at.sequence());
      SAMEBITS_NO_UNROLL
      for (int i = 0; slot >= 0 && i < width - 1; ++i) {
        at.store(state, slot, i, at.input(range.size() - (width - 1) + i));
      }
    }
  }

 private:
  template <class T>
  SAMEBITS_HD static Wide silu(const Wide& z) {
#ifdef __CUDA_ARCH__
    bool is_usual = sizeof(T) == 2;
#pragma unroll
    for (const float value : z.of) is_usual &= fabsf(value) <= arith::kSiluLimit;
    if (is_usual) return Wide::from([&](int i) { return arith::silu_within_limit(z[i]); });
#endif
    return Wide::from([&](int i) { return arith::activate<Activation::kSiluMul>(z[i]); });
  }
};

// The gradient before the activation, and each tile's term of the weight's.
struct ConvolutionWeightGradients : Convolution {
  // It decides the order of a sum.
  static constexpr int kTile = 64;

  Vectors gradient = {};
  Vectors of_sums = {};
  float* terms = nullptr;  // [tiles, channels, width]

  template <class T>
  SAMEBITS_HD void run(std::int64_t item) const {
    using Row = typename Cursor<T>::Row;
    Cursor<T> at(*this, item);
    Wide sums[kTaps] = {};
    for (int token = at.tokens().first; token < at.tokens().end; ++token) {
      if (!at.seek(token)) continue;
      const int position = token - at.range().first;
      const Wide given = at.load(gradient, token).widened();
      const Wide z = at.before_activation(position);
      const Row rounded = Row::narrowed(
          Wide::from([&](int i) { return given[i] * arith::slope<Activation::kSiluMul>(z[i]); }));
      const Wide of_z = rounded.widened();
      SAMEBITS_UNROLL
      for (int lag = 0; lag < kTaps; ++lag) {
        if (lag >= width) continue;
        const Wide input = at.input(position - lag).widened();
        sums[lag] = Wide::from([&](int i) { return fmaf(of_z[i], input[i], sums[lag][i]); });
      }
      at.store(of_sums, token, 0, rounded);
    }
    float* own = terms + (std::int64_t{at.index()} * channels + at.channel()) * width;
    SAMEBITS_UNROLL
    for (int lag = 0; lag < kTaps; ++lag) {
      SAMEBITS_UNROLL
      for (int i = 0; i < kChannels; ++i) {
        if (lag < width) own[i * width + width - 1 - lag] = sums[lag][i];
      }
    }
  }
};

// The gradients of x and of the state. After the tiles, there is an item for each sequence's state.
struct ConvolutionInputGradients : Convolution {
  Vectors of_sums = {};
  Vectors of_final = {};
  Vectors of_x = {};
  Vectors of_state = {};
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): steps are template arguments
  SAMEBITS_HD std::int64_t items() const {
    const int states = of_state.data == nullptr ? 0 : sequences.count();
    return std::int64_t{tiles() + states} * (channels / kChannels);
  }

  template <class T>
  SAMEBITS_HD void run(std::int64_t item) const {
    using Row = typename Cursor<T>::Row;
    Cursor<T> at(*this, item);
    if (at.index() >= tiles()) {
      at.enter(at.index() - tiles());
      SAMEBITS_NO_UNROLL
      for (int i = 0; i < width - 1; ++i) {
        at.store(of_state, at.sequence(), i, of_input(at, i - (width - 1)));
      }
      return;
    }
    for (int token = at.tokens().first; token < at.tokens().end; ++token) {
      at.store(of_x, token, 0, at.seek(token) ? of_input(at, token - at.range().first) : Row{});
    }
  }

 private:
  template <class T>
  SAMEBITS_HD auto of_input(const Cursor<T>& at, int position) const {
    using Row = typename Cursor<T>::Row;
    const RowRange range = at.range();
    Wide sum = at.weighted_sum([&](int lag) {
      const int reader = position + lag;
      return reader >= 0 && reader < range.size() ? at.load(of_sums, range.first + reader) : Row{};
    });
    if (const int kept = position - range.size() + width - 1; kept >= 0 && of_final.data) {
      const Wide later = at.load(of_final, at.sequence(), kept).widened();
      sum = Wide::from([&](int i) { return sum[i] + later[i]; });
    }
    return Row::narrowed(sum);
  }
};

}  // namespace samebits
