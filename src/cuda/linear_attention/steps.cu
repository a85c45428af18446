// The steps that need no scan: a thread takes an item of a convolution, and a lane for each chain
// takes one of the delta rule's.
#include "cuda/common/warp.cuh"
#include "cuda/linear_attention/chain_share.cuh"
#include "cuda/linear_attention/launch.h"

namespace samebits::gpu::linear_attention {
namespace {

constexpr int kThreads = 128;

// See core/delta_steps.h.
class Team {
 public:
  using Vector = ChainShare;

  SAMEBITS_DEVICE static Vector load(const Vectors& from, int token, int head, int size) {
    return with_float(from.dtype, [&]<class T>(T) {
      const T* values = from.at<const T>(token, head);
      Run<T> runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        runs[i] = first(i) < size ? Run<T>::load_aligned(values + first(i)) : Run<T>{};
      }
      return Vector::from([&](int i) { return arith::widen(runs[i / kDeltaRun][i % kDeltaRun]); });
    });
  }

  SAMEBITS_DEVICE static void store(const Vectors& to, int token, int head, int size,
                                    const Vector& values) {
    with_float(to.dtype, [&]<class T>(T) {
      T* vector = to.at<T>(token, head);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (first(run) >= size) break;
        store_run(vector + first(run),
                  [&](int i) { return arith::finite_or_nan(values[run * kDeltaRun + i]); });
      }
    });
  }

  SAMEBITS_DEVICE static float dot(const Vector& a, const Vector& b) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < Vector::kSize; ++i) sum = fmaf(a[i], b[i], sum);
    const unsigned members = ((1U << kDeltaChains) - 1) << (lane() - chain());
#pragma unroll
    for (int distance = 1; distance < kDeltaChains; distance *= 2) {
      sum += __shfl_xor_sync(members, sum, distance);
    }
    return arith::without_negative_zero(sum);
  }

  template <class Visit>
  SAMEBITS_DEVICE static void each(int count, Visit visit) {
#pragma unroll 1
    for (int i = chain(); i < count; i += kDeltaChains) visit(i);
  }

 private:
  SAMEBITS_DEVICE static int chain() { return lane() % kDeltaChains; }
  SAMEBITS_DEVICE static int first(int run) { return first_of_run(chain(), run); }
};

SAMEBITS_DEVICE std::int64_t thread_of_grid() {
  return std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

template <class Step>
__global__ void __launch_bounds__(kThreads) by_teams(const __grid_constant__ Step step) {
  overlap_with_neighbours();
  const std::int64_t item = thread_of_grid() / kDeltaChains;
  if (item < step.items()) step.run(item, Team{});
}

template <class Step, class T>
__global__ void __launch_bounds__(kThreads) by_threads(const __grid_constant__ Step step) {
  overlap_with_neighbours();
  if (thread_of_grid() < step.items()) step.template run<T>(thread_of_grid());
}

template <class Step>
void launch(const Gpu& gpu, std::string_view op, void (*kernel)(Step), std::int64_t threads,
            const Step& step, Stream stream) {
  if (threads == 0) return;
  launch_kernel(gpu, op,
                {.kernel = reinterpret_cast<const void*>(kernel),
                 .blocks = ceil_div(threads, kThreads),
                 .threads = kThreads,
                 .overlaps_previous = gpu.is_hopper()},
                stream, step);
}

template <class Step>
void run_teams(const Gpu& gpu, const Step& step, Stream stream) {
  launch(gpu, "gated_delta_rule", by_teams<Step>, step.items() * kDeltaChains, step, stream);
}

template <class Step>
void run_threads(const Gpu& gpu, const Step& step, Stream stream) {
  const auto kernel = with_float(step.x.dtype, []<class T>(T) { return &by_threads<Step, T>; });
  launch(gpu, "short_convolution", kernel, step.items(), step, stream);
}

}  // namespace

void run(const Gpu& gpu, const ConvolutionStep& step, Stream stream) {
  run_threads(gpu, step, stream);
}
void run(const Gpu& gpu, const ConvolutionWeightGradients& step, Stream stream) {
  run_threads(gpu, step, stream);
}
void run(const Gpu& gpu, const ConvolutionInputGradients& step, Stream stream) {
  run_threads(gpu, step, stream);
}
void run(const Gpu& gpu, const FactorStep& step, Stream stream) { run_teams(gpu, step, stream); }
void run(const Gpu& gpu, const TokenGradients& step, Stream stream) {
  run_teams(gpu, step, stream);
}
void run(const Gpu& gpu, const DecayGradients& step, Stream stream) {
  run_teams(gpu, step, stream);
}

}  // namespace samebits::gpu::linear_attention
