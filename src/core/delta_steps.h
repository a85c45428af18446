// The steps of the gated delta rule around its scans. Each has `items()` that do not depend on one
// another, and a Team runs one: a thread on the CPU, and a few lanes on the GPU. A Team has:
//
//   Vector                          its share of a head, as arith::Values
//   load(vectors, token, head, n)   with zeros after n values
//   store(vectors, token, head, n, values)
//   dot(a, b)                       in the order of a scan's
//   each(n, visit)                  calls visit(0) to visit(n - 1), once between its members
#pragma once

#include "core/expert_problems.h"
#include "core/scan_problem.h"

namespace samebits {

// What a call of the rule was given.
struct DeltaTokens {
  SequenceLayout sequences;
  Vectors q;
  Vectors k;
  Vectors v;
  Matrix<const void> decay;
  Matrix<const void> beta;
  Matrix<const void> a_log;  // one row, or none if its data is null
  Matrix<const void> dt_bias;
  int heads = 0;
  int key_size = 0;
  int value_size = 0;
  float scale = 1.0F;
  bool normalizes = false;

  // A token, and the first of the heads that share one of its key heads.
  struct Item {
    int token;
    int head;
  };

  SAMEBITS_HD int key_heads() const { return heads / k.run; }
  SAMEBITS_HD std::int64_t items() const { return std::int64_t{sequences.tokens()} * key_heads(); }
  SAMEBITS_HD Item item(std::int64_t index) const {
    const auto narrow = static_cast<int>(index);
    return {narrow / key_heads(), narrow % key_heads() * k.run};
  }

  SAMEBITS_HD bool has_gates() const { return a_log.data != nullptr; }
  SAMEBITS_HD float rate(int head) const { return -arith::exp(load_float(a_log, 0, head)); }
  SAMEBITS_HD float time_step(int token, int head) const {
    return load_float(decay, token, head) + load_float(dt_bias, 0, head);
  }
  SAMEBITS_HD float log_decay_of(int token, int head) const {
    if (!has_gates()) return load_float(decay, token, head);
    return rate(head) * arith::softplus(time_step(token, head));
  }
  SAMEBITS_HD float beta_of(int token, int head) const {
    const float given = load_float(beta, token, head);
    return has_gates() ? arith::sigmoid(given) : given;
  }

  template <class Team>
  SAMEBITS_HD float inverse_length(const Team& team, const typename Team::Vector& x) const {
    return normalizes ? arith::inverse_length(team.dot(x, x)) : 1.0F;
  }
};

// Works out what the scans multiply by. It also clears the output for tokens of no sequence.
struct FactorStep : DeltaTokens {
  arith::DeltaFactors* factors = nullptr;
  Vectors out = {};

  template <class Team>
  SAMEBITS_HD void run(std::int64_t index, const Team& team) const {
    const Item own = item(index);
    const auto query = team.load(q, own.token, own.head, key_size);
    const auto key = team.load(k, own.token, own.head, key_size);
    const float read = scale * inverse_length(team, query);
    const float inverse_k = inverse_length(team, key);
    team.each(k.run, [&](int i) {
      const int head = own.head + i;
      factors[std::int64_t{own.token} * heads + head] = arith::DeltaFactors::of(
          log_decay_of(own.token, head), beta_of(own.token, head), inverse_k, read);
    });
    if (out.data == nullptr || sequences.has(own.token)) return;
    for (int i = 0; i < k.run; ++i) team.store(out, own.token, own.head + i, value_size, {});
  }
};

SAMEBITS_HD void store_gradient(const Matrix<void>& out, int token, int head, float value) {
  if (out.data == nullptr) return;
  static_cast<float*>(out.data)[out.at(token, head)] =
      arith::narrow<float>(arith::finite_or_nan(value));
}

// Joins the scans' results into the gradients of q, k, v and beta.
struct TokenGradients : DeltaTokens {
  const arith::DeltaFactors* factors = nullptr;
  Vectors of_corrections = {};
  // ReadScan's two results, and WriteScan's.
  Vectors erased = {};
  Vectors read = {};
  Vectors written = {};
  Vectors of_q = {};
  Vectors of_k = {};
  Vectors of_v = {};
  Matrix<void> of_beta = {};
  float* increments = nullptr;  // [tokens, heads]; see DecayGradients

  template <class Team>
  SAMEBITS_HD void run(std::int64_t index, const Team& team) const {
    using Vector = typename Team::Vector;
    const Item own = item(index);
    const int token = own.token;
    const bool is_real = sequences.has(token);
    const Vector query = team.load(q, token, own.head, is_real ? key_size : 0);
    const Vector key = team.load(k, token, own.head, is_real ? key_size : 0);
    const float inverse_q = inverse_length(team, query);
    const float inverse_k = inverse_length(team, key);
    Vector of_query{};
    Vector of_key{};
    // What the norms take away along q and k.
    float along_q = 0.0F;
    float along_k = 0.0F;
    for (int head = own.head; head < own.head + k.run; ++head) {
      Vector of_value{};
      float of_strength = 0.0F;
      if (is_real) {
        const std::int64_t place = std::int64_t{token} * heads + head;
        const arith::DeltaFactors f = factors[place];
        const Vector of_change = team.load(of_corrections, token, head, value_size);
        const float of_write = team.dot(team.load(v, token, head, value_size), of_change);
        of_value = Vector::from([&](int i) { return f.write * of_change[i]; });

        const Vector by_read = team.load(read, token, head, key_size);
        const float of_output = f.read * team.dot(query, by_read);
        of_query = Vector::from([&](int i) { return fmaf(f.read, by_read[i], of_query[i]); });

        const Vector by_erase = team.load(erased, token, head, key_size);
        const Vector by_write = team.load(written, token, head, key_size);
        const float recalled = team.dot(key, by_erase);
        of_key = Vector::from(
            [&](int i) { return of_key[i] + fmaf(-f.erase, by_erase[i], by_write[i]); });

        along_q += of_output;
        along_k += fmaf(-2.0F * f.erase, recalled, f.write * of_write);
        of_strength = inverse_k * fmaf(-inverse_k * f.decay, recalled, of_write);
        if (has_gates()) {
          const float strength = beta_of(token, head);
          of_strength *= strength * (1.0F - strength);
        }
        team.each(1, [&](int) { increments[place] = fmaf(f.write, of_write, -of_output); });
      }
      team.store(of_v, token, head, value_size, of_value);
      team.each(1, [&](int) { store_gradient(of_beta, token, head, of_strength); });
    }
    const auto through_norm = [&](const Vector& of_x, const Vector& x, float along, float inverse) {
      const float part = -along * (inverse * inverse);
      return Vector::from([&](int i) { return normalizes ? fmaf(part, x[i], of_x[i]) : of_x[i]; });
    };
    team.store(of_q, token, own.head, key_size, through_norm(of_query, query, along_q, inverse_q));
    team.store(of_k, token, own.head, key_size, through_norm(of_key, key, along_k, inverse_k));
  }
};

// The gradient of a token's decay is the dot product of the state before it and that state's
// gradient. No scan has both, but from one token to the next it changes by an increment that
// TokenGradients knows. So it is worked out at each anchor, and is a running sum from there, too
// short to drift. An item is a token and a head, and does nothing unless such a sum starts there.
struct DecayGradients : DeltaTokens {
  // Contiguous along V.
  States initial = {};
  States of_initial = {};
  States anchors = {};
  States of_anchors = {};
  const float* increments = nullptr;
  Matrix<void> of_decay = {};
  Matrix<void> of_a_log = {};
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): steps are template arguments
  SAMEBITS_HD std::int64_t items() const { return std::int64_t{sequences.tokens()} * heads; }

  template <class Team>
  SAMEBITS_HD void run(std::int64_t index, const Team& team) const {
    const int start = static_cast<int>(index) / heads;
    const int head = static_cast<int>(index) % heads;
    if (!sequences.has(start)) {
      return team.each(2, [&](int i) { store_gradient(i ? of_a_log : of_decay, start, head, 0); });
    }
    const int sequence = sequences.sequence_of(start);
    const RowRange range = sequences.range(sequence);
    const int anchor = anchor_slot(range, start);
    if (anchor < 0 && start != range.first) return;
    float sum = anchor < 0 ? dot(team, initial, of_initial, sequence, head)
                           : dot(team, anchors, of_anchors, anchor, head);
    const int end = lesser(range.end, start + kAnchorTokens);
    for (int first = start; first < end; first += arith::kDeltaChains) {
      const int count = lesser(end - first, arith::kDeltaChains);
      const auto steps = arith::Values<arith::kDeltaChains>::from([&](int i) {
        return i < count ? increments[std::int64_t{first + i} * heads + head] : 0.0F;
      });
      const auto after = [&](int taken) {
        float total = sum;
        SAMEBITS_UNROLL
        for (int i = 0; i < steps.kSize; ++i) total = i < taken ? total + steps[i] : total;
        return total;
      };
      team.each(count, [&](int i) { store(first + i, head, after(i)); });
      sum = after(count);
    }
  }

 private:
  template <class Team>
  SAMEBITS_HD float dot(const Team& team, const States& a, const States& b, int slot,
                        int head) const {
    const Vectors left{a.at(slot, head), DType::kFloat32, static_cast<int>(a.inner_stride)};
    const Vectors right{b.at(slot, head), DType::kFloat32, static_cast<int>(b.inner_stride)};
    float sum = 0.0F;
    for (int row = 0; left.data != nullptr && row < key_size; ++row) {
      sum += team.dot(team.load(left, row, 0, value_size), team.load(right, row, 0, value_size));
    }
    return sum;
  }

  SAMEBITS_HD void store(int token, int head, float of_log) const {
    if (!has_gates()) return store_gradient(of_decay, token, head, of_log);
    const float step = time_step(token, head);
    const float of_softplus = of_log * rate(head);
    store_gradient(of_decay, token, head, of_softplus * arith::sigmoid(step));
    store_gradient(of_a_log, token, head, of_softplus * arith::softplus(step));
  }
};

}  // namespace samebits
