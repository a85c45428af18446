// RoPE on the CPU. A task is one token, whose heads share their rotations.
#include "cpu/targets.h"

#include <algorithm>

#include "arith/rotation.h"
#include "core/dispatch.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rope.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void rotate_token(const RopeProblem& p, std::int64_t row, std::int64_t token) {
  constexpr std::int64_t kPiece = 64;
  const std::int64_t position = p.positions.at(row, token);
  for (std::int64_t first = 0; first < p.pairs; first += kPiece) {
    const std::int64_t count = std::min(kPiece, p.pairs - first);
    arith::Rotation rotations[kPiece];
    for (std::int64_t i = 0; i < count; ++i) {
      rotations[i] = {position, p.frequencies[(first + i) * p.frequency_stride], p.factor};
    }
    for (const RopeProblem::Operand* of : {&p.q, &p.k}) {
      for (std::int64_t head = 0; head < of->heads; ++head) {
        const T* from = of->x.at<const T>(row, token, head) + first * of->x.stride;
        T* to = of->out.at<T>(row, token, head) + first * of->out.stride;
        for (std::int64_t i = 0; i < count; ++i) {
          const float x = arith::widen(from[i * of->x.stride]);
          const float y = arith::widen(from[(i + p.pairs) * of->x.stride]);
          to[i * of->out.stride] = arith::narrow<T>(rotations[i].first(x, y));
          to[(i + p.pairs) * of->out.stride] = arith::narrow<T>(rotations[i].second(x, y));
        }
      }
    }
  }
}

}  // namespace

void run_rope(const RopeProblem& problem) {
  const auto rotate = with_float(problem.dtype, []<class T>(T) { return &rotate_token<T>; });
  parallel_for(problem.batch * problem.tokens, [&](std::int64_t task) {
    rotate(problem, task / problem.tokens, task % problem.tokens);
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_rope);

void rope(const RopeProblem& problem) { HWY_DYNAMIC_DISPATCH(run_rope)(problem); }

}  // namespace samebits::cpu
#endif
