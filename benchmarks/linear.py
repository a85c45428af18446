"""Times `linear` beside its peer: cuBLAS on the GPU, PyTorch's fp32 matmul on the CPU."""

import argparse
import resource
import statistics
from functools import partial

from timing import cpu_microseconds, gpu_microseconds

import samebits as sb
import torch

# (N, K): the projections of Llama-3-8B, two of Llama-3-70B on 8 ranks, and a small model's.
LAYERS = [
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (1280, 8192),
    (8192, 1024),
    (2048, 2048),
]
ROTATED_BYTES = 300_000_000  # several times any L2


def on_gpu(rows: list[int]) -> None:
    print(f"{torch.cuda.get_device_name()}, bf16; speed is cuBLAS's time over ours")
    print("     M      N      K  cuBLAS us  shards=1 us  speed  shards=8 us  speed")
    candidates = {
        "cublas": torch.nn.functional.linear,
        "shards=1": sb.linear,
        "shards=8": partial(sb.linear, shards=8),
    }
    speeds: dict[str, list[float]] = {"shards=1": [], "shards=8": []}
    for n, k in LAYERS:
        copies = max(3, ROTATED_BYTES // (2 * n * k))
        weights = torch.randn(copies, n, k, device="cuda", dtype=torch.bfloat16) / k**0.5
        for m in rows:
            x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
            times = gpu_microseconds(
                {name: [partial(f, x, w) for w in weights] for name, f in candidates.items()}
            )
            line = f"{m:6} {n:6} {k:6} {times['cublas']:10.1f}"
            for name, values in speeds.items():
                values.append(times["cublas"] / times[name])
                line += f" {times[name]:12.1f} {values[-1]:6.2f}"
            print(line, flush=True)
    for name, values in speeds.items():
        print(f"{name}: geometric mean {statistics.geometric_mean(values):.3f}", end="")
        print(f", worst {min(values):.3f}")


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def on_cpu(m: int = 512, n: int = 4096, k: int = 4096) -> None:
    x, w = torch.randn(m, k), torch.randn(n, k)
    half_x, half_w = x.bfloat16(), w.bfloat16()
    before = peak_mebibytes()
    result = sb.linear(half_x, half_w, shards=8)
    scratch = peak_mebibytes() - before - result.nbytes / 2**20
    times = cpu_microseconds(
        {
            "PyTorch fp32": [lambda: x @ w.T],
            "shards=1": [lambda: sb.linear(half_x, half_w)],
            "shards=8": [lambda: sb.linear(half_x, half_w, shards=8)],
        }
    )
    print(f"{m} x {n} x {k} on {torch.get_num_threads()} threads")
    for name, time in times.items():
        rate, speed = 2 * m * n * k / time / 1000, times["PyTorch fp32"] / time
        print(f"{name:12} {time / 1000:8.1f} ms {rate:8.1f} GFLOP/s  speed {speed:.2f}")
    print(f"peak memory beyond the operands and the result: {scratch:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--m", type=int, nargs="+", default=[2048, 8192], help="rows, on the GPU")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.device == "cuda":
        on_gpu(arguments.m)
    else:
        on_cpu()


if __name__ == "__main__":
    main()
