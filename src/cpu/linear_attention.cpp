// The gated delta rule and the short convolution on the CPU. A scan's loops run along its columns,
// which never meet, so the compiler can vectorize them without changing a sum.
#include "cpu/targets.h"

#include <algorithm>
#include <concepts>

#include "arith/tree.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear_attention.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

// A task takes this many columns.
constexpr int kScanSlice = 32;

using arith::kDeltaChains;

int chain_of(int element) { return element / arith::kDeltaRun % kDeltaChains; }

// The `count` values from `first` on, and then zeros.
void read(const Vectors& from, int token, int head, int first, int count, std::span<float> to) {
  with_float(from.dtype, [&]<class T>(T) {
    const T* values = from.at<const T>(token, head) + first;
    for (int i = 0; i < count; ++i) to[i] = arith::widen(values[i]);
  });
  std::fill(to.begin() + count, to.end(), 0.0F);
}

void write(const Vectors& to, int token, int head, int first, std::span<const float> from) {
  with_float(to.dtype, [&]<class T>(T) {
    T* values = to.at<T>(token, head) + first;
    for (const float value : from) *values++ = arith::narrow<T>(arith::finite_or_nan(value));
  });
}

// See core/delta_steps.h.
struct Team {
  using Vector = arith::Values<kLargestDeltaHead>;

  static Vector load(const Vectors& from, int token, int head, int size) {
    Vector values;
    read(from, token, head, 0, size, values.of);
    return values;
  }

  static void store(const Vectors& to, int token, int head, int size, const Vector& values) {
    write(to, token, head, 0, std::span(values.of).first(size));
  }

  static float dot(const Vector& a, const Vector& b) {
    float chains[kDeltaChains] = {};
    for (int i = 0; i < Vector::kSize; ++i) {
      chains[chain_of(i)] = fmaf(a[i], b[i], chains[chain_of(i)]);
    }
    return arith::without_negative_zero(arith::tree(chains, kDeltaChains, arith::Plus{}));
  }

  template <class Visit>
  static void each(int count, Visit visit) {
    for (int i = 0; i < count; ++i) visit(i);
  }
};

// A slice of a scan's columns; see arith/delta_rule.h.
class State {
 public:
  using Outer = arith::Values<kScanSlice>;

  State(int rows, int first, int columns) : rows_(rows), first_(first), columns_(columns) {}

  int first() const { return first_; }
  int columns() const { return columns_; }

  void load(const States& states, int slot, int head) {
    visit(states, slot, head, [](float& own, const float& stored) { own = stored; });
  }
  void store(const States& states, int slot, int head) {
    visit(states, slot, head, [](const float& own, float& stored) {
      stored = arith::narrow<float>(arith::finite_or_nan(own));
    });
  }

  Outer chains(const Team::Vector& u) const {
    Outer sums[kDeltaChains] = {};
    for (int i = 0; i < rows_; ++i) {
      float* sum = sums[chain_of(i)].of;
      for (int j = 0; j < Outer::kSize; ++j) sum[j] = fmaf(u[i], values_[i][j], sum[j]);
    }
    return arith::tree(sums, kDeltaChains, [](Outer a, const Outer& b) {
      for (int j = 0; j < Outer::kSize; ++j) a.of[j] += b[j];
      return a;
    });
  }

  static Outer total(const Outer& summed) { return summed; }

  void scale(float factor) {
    for (int i = 0; i < rows_; ++i) {
      for (float& value : values_[i]) value *= factor;
    }
  }

  void add(const Team::Vector& u, Outer x) {
    for (int i = 0; i < rows_; ++i) {
      const float factor = u[i];
      for (int j = 0; j < Outer::kSize; ++j) values_[i][j] = fmaf(factor, x[j], values_[i][j]);
    }
  }

 private:
  template <class Visit>
  void visit(const States& states, int slot, int head, Visit both) {
    float* matrix = states.at(slot, head);
    for (int i = 0; matrix != nullptr && i < rows_; ++i) {
      for (int j = 0; j < columns_; ++j) {
        both(values_[i][j], matrix[i * states.inner_stride + (first_ + j) * states.outer_stride]);
      }
    }
  }

  float values_[kLargestDeltaHead][Outer::kSize] = {};
  int rows_;
  int first_;
  int columns_;
};

template <class Kind>
struct Token {
  const ScanProblem<Kind>& p;
  const State& state;
  int token;
  int head;

  arith::DeltaFactors factors() const { return p.factors_of(token, head); }

  Team::Vector inner(int index) const {
    return Team::load(p.inners[index], token, head, p.inner_size);
  }

  State::Outer outer(int index) const {
    State::Outer values;
    read(p.outers[index], token, head, state.first(), state.columns(), values.of);
    for (float& value : values.of) value = arith::scan_input<Kind>(index, value, factors());
    return values;
  }

  void emit(int index, State::Outer totals) const {
    for (float& value : totals.of) value = arith::scan_result<Kind>(value, factors());
    write(p.results[index], token, head, state.first(),
          std::span(totals.of).first(state.columns()));
  }
};

template <class Kind>
void run(const ScanProblem<Kind>& p) {
  const int slices = ceil_div(p.outer_size, kScanSlice);
  const int per_sequence = p.heads * slices;
  parallel_for(std::int64_t{p.sequences.count()} * per_sequence, [&](std::int64_t task) {
    const int sequence = static_cast<int>(task / per_sequence);
    const int head = static_cast<int>(task % per_sequence) / slices;
    const int first = static_cast<int>(task % slices) * kScanSlice;
    const RowRange range = p.sequences.range(sequence);
    if (!p.has_work(range)) return;
    State state(p.inner_size, first, lesser(p.outer_size - first, kScanSlice));
    state.load(p.initial, p.sequences.first_slot(sequence), head);
    for (int i = 0; i < range.size(); ++i) {
      const int token = Kind::kIsReversed ? range.end - 1 - i : range.first + i;
      if (!Kind::kIsReversed) state.store(p.anchors, anchor_slot(range, token), head);
      Kind::step(state, Token<Kind>{p, state, token, head});
      if (Kind::kIsReversed) state.store(p.anchors, anchor_slot(range, token), head);
    }
    state.store(p.final, p.sequences.slot(sequence), head);
  });
}

template <class First, class Second>
void run(const ScanPair<First, Second>& pair) {
  run(pair.first);
  run(pair.second);
}

template <class Body>
void for_each_item(std::int64_t items, Body body) {
  constexpr std::int64_t kPerTask = 64;
  in_runs(items, kPerTask, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) body(i);
  });
}

void run(const std::derived_from<DeltaTokens> auto& step) {
  for_each_item(step.items(), [&](std::int64_t item) { step.run(item, Team{}); });
}

void run(const std::derived_from<Convolution> auto& step) {
  with_float(step.x.dtype, [&]<class T>(T) {
    for_each_item(step.items(), [&](std::int64_t item) { step.template run<T>(item); });
  });
}

}  // namespace

void run_linear_attention(const LinearAttentionStep& step) {
  std::visit([](const auto& problem) { run(problem); }, step);
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_linear_attention);

void linear_attention_step(const LinearAttentionStep& step) {
  HWY_DYNAMIC_DISPATCH(run_linear_attention)(step);
}

}  // namespace samebits::cpu
#endif
