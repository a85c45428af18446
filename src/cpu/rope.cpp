// RoPE on the CPU. A task is one token, whose heads share their rotations.
#include "cpu/targets.h"

#include <algorithm>

#include "arith/formulas.h"
#include "arith/rotation.h"
#include "arith/tree.h"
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

// One head's values, after its norm if it has one.
template <class T>
class Head {
 public:
  Head(const RopeProblem& p, const RopeProblem::Operand& of, const T* first)
      : of_(of), first_(first), zero_centered_(p.zero_centered) {
    if (of.weight == nullptr) return;
    const int width = static_cast<int>(p.dim);
    float squares[RopeProblem::kWidestNorm] = {};
    for (int i = 0; i < width; ++i) squares[i] = given(i) * given(i);
    inverse_ = arith::inverse_rms(arith::tree(squares, width, arith::Plus{}), width, p.eps);
  }

  T operator[](std::int64_t i) const {
    if (of_.weight == nullptr) return first_[i * of_.x.stride];
    const float weight = arith::widen(static_cast<const T*>(of_.weight)[i * of_.weight_stride]);
    return arith::narrow<T>(
        zero_centered_ ? arith::normalize_affine(given(i), {0.0F, inverse_}, weight + 1.0F, 0.0F)
                       : arith::normalize<T>(given(i), inverse_, weight));
  }

 private:
  float given(std::int64_t i) const { return arith::widen(first_[i * of_.x.stride]); }

  const RopeProblem::Operand& of_;
  const T* first_;
  bool zero_centered_;
  float inverse_ = 1.0F;
};

template <class T>
void rotate_token(const RopeProblem& p, std::int64_t row, std::int64_t token) {
  constexpr std::int64_t kPiece = 64;
  const std::int64_t position = p.positions.at(row, token);
  for (std::int64_t first = 0; first == 0 || first < p.pairs; first += kPiece) {
    const std::int64_t count = std::min(kPiece, p.pairs - first);
    arith::Rotation rotations[kPiece] = {};
    for (std::int64_t i = 0; p.frequencies != nullptr && i < count; ++i) {
      rotations[i] = {position, p.frequencies[(first + i) * p.frequency_stride], p.factor};
    }
    for (const RopeProblem::Operand* of : {&p.q, &p.k, &p.v}) {
      T* heads = of->heads == 0 ? nullptr : p.destination<T>(*of, row, token);
      for (std::int64_t head = 0; heads != nullptr && head < of->heads; ++head) {
        const Head<T> from(p, *of, of->x.at<const T>(row, token, head));
        T* to = heads + head * of->out.head_stride + first * of->out.stride;
        for (std::int64_t i = 0; i < count; ++i) {
          const T x = from[first + i];
          const T y = from[first + i + p.pairs];
          const float turned_x = rotations[i].first(arith::widen(x), arith::widen(y));
          const float turned_y = rotations[i].second(arith::widen(x), arith::widen(y));
          to[i * of->out.stride] = of->turns ? arith::narrow<T>(turned_x) : x;
          to[(i + p.pairs) * of->out.stride] = of->turns ? arith::narrow<T>(turned_y) : y;
        }
        for (std::int64_t i = 2 * p.pairs; first == 0 && i < p.dim; ++i) {
          to[i * of->out.stride] = from[i];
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
