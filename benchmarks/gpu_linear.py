"""Times `sb.linear` beside default cuBLAS, cuBLAS without split-K and a fixed-tile Triton kernel.

Writes linear.json and linear.png, and says where a kernel changed a row's bits with the batch.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from linear_report import Report, Shape, plot, summary
from timing import gpu_microseconds
from tqdm import tqdm

import samebits as sb

Linear = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Measure = Callable[[torch.Tensor, int], tuple[dict[str, float], list[str]]]

# (N, K)
LAYERS = {
    "Llama-3-8B qkv": (6144, 4096),
    "Llama-3-8B o": (4096, 4096),
    "Llama-3-8B gate_up": (28672, 4096),
    "Llama-3-8B down": (4096, 14336),
    "Llama-3-70B qkv, 1 of 8 ranks": (1280, 8192),
    "Llama-3-70B o, 1 of 8 ranks": (8192, 1024),
    "Llama-3.2-1B o": (2048, 2048),
    "Qwen2.5-7B qkv": (4608, 3584),
    "Qwen2.5-7B down": (3584, 18944),
    "Qwen2.5-32B o": (5120, 5120),
    "DeepSeek-V3 expert down": (7168, 2048),
    "Phi-3-mini qkv": (9216, 3072),
    "Gemma-2-9B o": (3584, 4096),
    "Qwen3-4B vocabulary": (151936, 2560),
}
ROWS = [1, 7, 16, 48, 64, 96, 128, 200, 256, 333, 512, 777, 1024, 2048, 3000, 4096, 8192]
ROTATED_BYTES = 200_000_000  # several times any L2


def cublas_unsplit(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    cuda = torch.backends.cuda
    library = cuda.preferred_blas_library()
    cuda.preferred_blas_library("cublaslt")
    cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    try:
        return F.linear(x, weight)
    finally:
        cuda.matmul.allow_bf16_reduced_precision_reduction = True
        cuda.preferred_blas_library(library)


def measure(
    kernels: dict[str, tuple[Linear, torch.Tensor]], x: torch.Tensor, rounds: int
) -> tuple[dict[str, float], list[str]]:
    """Each kernel's time, and those whose first row differs from that row alone."""
    calls, changed = {}, []
    for name, (linear, weights) in kernels.items():
        rows = x.to(weights.dtype)
        calls[name] = [partial(linear, rows, weight) for weight in weights]
        if not torch.equal(linear(rows, weights[0])[:1], linear(rows[:1], weights[0])):
            changed.append(name)
    return gpu_microseconds(calls, rounds), changed


def kernels_for(n: int, k: int) -> dict[str, tuple[Linear, torch.Tensor]]:
    """Each with copies of the weight, which it takes in turn."""
    import fixed_tile  # Triton needs a GPU

    copies = max(2, -(-ROTATED_BYTES // (2 * n * k)))
    weights = torch.randn(copies, n, k, device="cuda", dtype=torch.bfloat16) / k**0.5
    halves, turned = weights.half(), weights.mT.contiguous().mT
    return {
        "cuBLAS": (F.linear, weights),
        "samebits": (sb.linear, weights),
        "samebits shards=8": (partial(sb.linear, shards=8), weights),
        "cuBLAS no split-K": (cublas_unsplit, weights),
        "fixed-tile Triton": (fixed_tile.linear, weights),
        "cuBLAS fp16": (F.linear, halves),
        "samebits fp16": (sb.linear, halves),
        "cuBLAS [K, N]": (F.linear, turned),
        "samebits [K, N]": (sb.linear, turned),
    }


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--m", type=int, nargs="+", default=ROWS, help="the batch sizes")
    parser.add_argument("--rounds", type=int, default=5, help="timings to take the median of")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a directory")
    return parser.parse_args()


def time_layers(arguments: argparse.Namespace, prepare: Callable[[int, int], Measure]) -> Report:
    """Every layer at every M. `prepare` takes a layer's N and K."""
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    shapes: list[Shape] = []
    with tqdm(total=len(LAYERS) * len(arguments.m), unit="shape") as progress:
        for layer, (n, k) in LAYERS.items():
            progress.set_description(layer)
            measure_rows = prepare(n, k)
            x = torch.randn(max(arguments.m), k, device="cuda", dtype=torch.bfloat16)
            for m in arguments.m:
                times, changed = measure_rows(x[:m], arguments.rounds)
                shapes.append(
                    Shape(layer=layer, m=m, n=n, k=k, microseconds=times, changed=changed)
                )
                progress.update()
    card = torch.cuda.get_device_name()
    return Report(card=card, torch=torch.__version__, cuda=torch.version.cuda, shapes=shapes)


def main() -> None:
    arguments = parse_arguments(__doc__)
    if not torch.cuda.is_available():
        print("The benchmark of linear on a GPU needs one.")
        return
    report = time_layers(arguments, lambda n, k: partial(measure, kernels_for(n, k)))
    card, shapes = report["card"], report["shapes"]
    (arguments.output / "linear.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(shapes, card, arguments.output / "linear.png")
    print(f"{card}\n{summary(shapes)}\nWrote linear.json and linear.png in {arguments.output}")


if __name__ == "__main__":
    main()
