// A stable counting sort of the choices by expert. A block takes a chunk of them, and each of its
// warps a stretch of that. With several chunks, a first kernel counts each one's.
#include "cuda/common/warp.cuh"
#include "cuda/experts/launch.h"

namespace samebits::gpu::experts {

extern __shared__ int counts[];  // [kWarps, experts]

namespace {

class Chunk {
 public:
  // Counts each warp's choices of each expert.
  SAMEBITS_DEVICE explicit Chunk(const SortProblem& p)
      : p_(p), own_(counts + threadIdx.x / 32 * p.experts) {
    const int length = round_up(ceil_div(p.count, static_cast<int>(gridDim.x) * kWarps), 32);
    first_ = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32) * length;
    end_ = lesser(first_ + length, p.count);
    for (int expert = lane(); expert < p.experts; expert += 32) own_[expert] = 0;
    __syncwarp();
    overlap_with_neighbours();
#pragma unroll 4
    for (int choice = first_ + lane(); choice < end_; choice += 32) {
      if (const int expert = p.expert_of(choice); expert >= 0) atomicAdd(own_ + expert, 1);
    }
    __syncthreads();
  }

  SAMEBITS_DEVICE int count(int expert) const {
    int sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += counts[warp * p_.experts + expert];
    return sum;
  }

  // Turns each warp's count into the row of its first choice, given that of the chunk's.
  SAMEBITS_DEVICE void start_at(int expert, int row) const {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      int& entry = counts[warp * p_.experts + expert];
      const int count = entry;
      entry = row;
      row += count;
    }
  }

  // After start_at for every expert. Between them, those have `rows`.
  SAMEBITS_DEVICE void place(int rows) const {
    for (int choice = first_ + lane(); choice - lane() < end_; choice += 32) {
      const int expert = choice < end_ ? p_.expert_of(choice) : -1;
      const unsigned alike = __match_any_sync(~0U, expert);
      const int earlier = __popc(alike & ((1U << lane()) - 1));
      const int row = expert < 0 ? -1 : own_[expert] + earlier;
      __syncwarp();
      if (expert >= 0 && earlier == 0) own_[expert] += __popc(alike);
      __syncwarp();
      if (expert >= 0) p_.tokens[row] = choice / p_.k;
      if (choice < end_) p_.places[choice] = row;
      if (choice < end_ && choice >= rows) p_.tokens[choice] = -1;
    }
  }

 private:
  const SortProblem& p_;
  int* own_;
  int first_;
  int end_;
};

// The sum of the values of the threads before this one. `total` grows by that of all.
SAMEBITS_DEVICE int sum_before_thread(int value, int& total) {
  __shared__ int of_warps[kWarps];
  const int through = sum_through_lane(value);
  if (lane() == 31) of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  int before = through - value;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / 32) before += of_warps[warp];
    total += of_warps[warp];
  }
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(kThreads) count_choices(const __grid_constant__ SortProblem p) {
  const Chunk chunk(p);
  for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) {
    p.chunk_counts[blockIdx.x * p.experts + expert] = chunk.count(expert);
  }
}

__global__ void __launch_bounds__(kThreads) sort_choices(const __grid_constant__ SortProblem p) {
  const Chunk chunk(p);
  int rows = 0;
  for (int first = 0; first < p.experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    int of_all = 0;
    int of_earlier_chunks = 0;
    if (expert < p.experts && gridDim.x == 1) {
      of_all = chunk.count(expert);
    } else if (expert < p.experts) {
#pragma unroll 16
      for (unsigned other = 0; other < gridDim.x; ++other) {
        const int count = p.chunk_counts[other * p.experts + expert];
        of_all += count;
        of_earlier_chunks += other < blockIdx.x ? count : 0;
      }
    }
    const int of_earlier_rounds = rows;
    const int offset = of_earlier_rounds + sum_before_thread(of_all, rows);
    if (expert >= p.experts) continue;
    chunk.start_at(expert, offset + of_earlier_chunks);
    if (blockIdx.x == 0) p.offsets[expert] = offset;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) p.offsets[p.experts] = rows;
  __syncthreads();
  chunk.place(rows);
}

}  // namespace

void run(const Gpu& gpu, const SortProblem& p, Stream stream) {
  const int chunks = SortProblem::chunks(p.count);
  const int shared_bytes = kWarps * p.experts * 4;
  if (chunks > 1) launch(gpu, "sort_by_expert", count_choices, chunks, p, stream, shared_bytes);
  launch(gpu, "sort_by_expert", sort_choices, chunks, p, stream, shared_bytes);
}

}  // namespace samebits::gpu::experts
