// Sampling and scoring on the CPU. A task is one row, which it widens once.
#include "cpu/targets.h"

#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sample.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/producers_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

// A Row of arith::Sampler.
class WideRow {
 public:
  WideRow(const RowProblem& p, std::int64_t row)
      : width_(p.width), logits_(round_up(p.width, arith::kQuadTokens), -INFINITY) {
    const std::int64_t first = p.rows.offsets(row).of[RowProblem::kX];
    for (std::int64_t i = 0; i < width_; ++i) {
      logits_[i] = load_float(p.x.data, p.x.dtype, first + i * p.x.stride);
    }
  }

  std::int64_t width() const { return width_; }
  float logit(int token) const { return logits_[token]; }

  float largest() const {
    float result = -INFINITY;
    for (const float logit : logits_) result = logit > result ? logit : result;
    return result;
  }

  template <class Map>
  float tree(Map map) const {
    return row_tree(width_, [&](Span& span) HWY_ATTR {
      const float* from = logits_.data() + span.first;
      for (int i = 0; i < span.count; ++i) span.values[i] = map(from[i]);
    });
  }

  template <class Holds>
  int count(Holds holds) const {
    int result = 0;
    for (std::int64_t i = 0; i < width_; ++i) result += holds(logits_[i]) ? 1 : 0;
    return result;
  }

  template <class Key>
  int first_largest(Key key) const {
    arith::Leader leader;
    for (int quad = 0; quad < std::ssize(logits_) / arith::kQuadTokens; ++quad) {
      arith::Quad<float> logits{};
      std::copy_n(&logits_[std::size_t{arith::kQuadTokens} * quad], arith::kQuadTokens, logits.of);
      leader.see(quad, key(quad, logits));
    }
    return leader.token;
  }

 private:
  std::int64_t width_;
  std::vector<float> logits_;
};

// Flattened, so that the sampler's lambdas are compiled for this instruction set too.
template <class T, class Problem>
HWY_FLATTEN void solve_row(const Problem& problem, std::int64_t number) {
  WideRow row(problem.logits, number);
  problem.template solve<T>(row, number, true);
}

}  // namespace

void run_sample(const SampleProblem& problem) {
  const auto sample =
      with_float(problem.logits.x.dtype, []<class T>(T) { return &solve_row<T, SampleProblem>; });
  parallel_for(problem.logits.rows.count, [&](std::int64_t row) { sample(problem, row); });
}

void run_score(const ScoreProblem& problem) {
  parallel_for(problem.logits.rows.count,
               [&](std::int64_t row) { solve_row<float>(problem, row); });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_sample);
HWY_EXPORT(run_score);

void sample(const SampleProblem& problem) { HWY_DYNAMIC_DISPATCH(run_sample)(problem); }
void score(const ScoreProblem& problem) { HWY_DYNAMIC_DISPATCH(run_score)(problem); }

}  // namespace samebits::cpu
#endif
