"""Times `sb.linear` on the CPU beside PyTorch, on the same threads."""

import resource

import torch
from timing import cpu_microseconds

import samebits as sb

N = K = 4096


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compare(m: int, peer: torch.dtype, repeats: int) -> None:
    x, w = torch.randn(m, K), torch.randn(N, K)
    peer_x, peer_w, half_x, half_w = x.to(peer), w.to(peer), x.bfloat16(), w.bfloat16()
    before = peak_mebibytes()
    result = sb.linear(half_x, half_w, shards=8)
    scratch = max(peak_mebibytes() - before - result.nbytes / 2**20, 0)
    candidates = {
        str(peer): lambda: peer_x @ peer_w.T,
        "shards=1": lambda: sb.linear(half_x, half_w),
        "shards=8": lambda: sb.linear(half_x, half_w, shards=8),
    }
    times = cpu_microseconds({name: [call] * repeats for name, call in candidates.items()})
    print(f"{m} x {N} x {K} on {torch.get_num_threads()} threads; {scratch:.1f} MiB of new scratch")
    for name, time in times.items():
        print(f"  {name:15} {time / 1000:8.2f} ms  speed {times[str(peer)] / time:.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(512, torch.float32, repeats=1)
    compare(1, torch.bfloat16, repeats=20)
