"""Times the collectives and the fused products across processes, beside Gloo's or NCCL's:

torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py
"""

import argparse
import itertools
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from shared_gpu import LAYERS, ROWS
from timing import Call, cpu_microseconds, gpu_microseconds

import samebits as sb

SIZES = [4 << shift for shift in range(10, 25, 2)]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WIDTH = 7168


def collectives(g: sb.Group, size: int, dtype: torch.dtype) -> dict[str, tuple[Call, Call]]:
    """The peer's and ours, where the larger tensor has about `size` bytes."""
    # Zeros, since an all-reduce in place would take anything else to infinity.
    part = torch.zeros(size // dtype.itemsize // g.world_size, dtype=dtype, device=g.device)
    whole = part.repeat(g.world_size)
    return {
        "all_reduce": (partial(dist.all_reduce, whole), partial(g.all_reduce, whole, out=whole)),
        "reduce_scatter": (
            partial(dist.reduce_scatter_tensor, part, whole),
            partial(g.reduce_scatter, whole, out=part),
        ),
        "all_gather": (
            partial(dist.all_gather_into_tensor, whole, part),
            partial(g.all_gather, part, out=whole),
        ),
    }


def pipeline(g: sb.Group, rows: int) -> tuple[Call, Call]:
    """The peer moves the bytes around our fused norm and quantizer."""
    x = torch.randn(rows, WIDTH, dtype=torch.bfloat16, device=g.device)
    weight, own = torch.ones_like(x[0]), torch.empty_like(x[: rows // g.world_size])
    data, scale = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, 1, dtype=torch.float32)

    def stages() -> None:
        dist.reduce_scatter_tensor(own, x)
        q = sb.rms_norm(own, weight, quant="token")
        dist.all_gather_into_tensor(data, q.data.view(torch.uint8))
        dist.all_gather_into_tensor(scale, q.scale)

    return stages, partial(g.reduce_scatter_norm, x, weight, quant="token", gather=True)


def products(g: sb.Group, m: int, k: int, n: int) -> dict[str, tuple[Call, Call]]:
    """PyTorch's product and the peer's collective, and ours."""
    x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=g.device) for rows in (m, n))
    # The peer needs rows that the ranks divide.
    whole = x.new_zeros(m + -m % g.world_size, n)
    own = torch.empty_like(whole[: len(whole) // g.world_size])
    # Eight where the world can keep that, and otherwise one for each rank.
    shards = 8 if 8 % g.world_size == 0 else g.world_size

    def scatter() -> None:
        torch.mm(x, weight.T, out=whole[:m])
        dist.reduce_scatter_tensor(own, whole)

    return {
        "linear_all_reduce": (
            lambda: dist.all_reduce(torch.mm(x, weight.T)),
            partial(g.linear_all_reduce, x, weight, shards=shards),
        ),
        "linear_reduce_scatter": (
            scatter,
            partial(g.linear_reduce_scatter, x, weight, shards=shards),
        ),
    }


def compare(g: sb.Group, name: str, size: int, pair: tuple[Call, Call]) -> None:
    repeats = max(2, min(100, (16 << 20) // size))
    candidates = {"peer": [pair[0]] * repeats, "ours": [pair[1]] * repeats}
    timer: Callable[..., dict[str, float]] = (
        gpu_microseconds if g.device.type == "cuda" else partial(cpu_microseconds, ready=g.barrier)
    )
    times = timer(candidates)
    slowest = g.all_gather(torch.tensor([[times["peer"], times["ours"]]], device=g.device))
    peer, ours = slowest.amax(0).tolist()
    if g.rank == 0:
        print(f"{name:42} {size >> 10:9} {peer:10.1f} {ours:10.1f} {peer / ours:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs, if each has one")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--transport", choices=["auto", "heap", "distributed"], default="auto")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--rows", type=int, nargs="*", default=[8, 512, 8192], help="for the norm")
    parser.add_argument("--m", type=int, nargs="*", help="for the products; default: some on GPUs")
    flags = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpu = flags.device == "cuda" or (flags.device is None and has_gpus)
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if on_gpu else "gloo")
    with sb.Group(transport=flags.transport) as g:
        if g.rank == 0:
            print(f"{g.world_size} ranks on {g.device.type}, the {g.transport} transport")
            print(f"{'':42} {'KiB':>9} {dist.get_backend() + ' us':>10} {'ours us':>10}   speed")
        for size in flags.sizes:
            for name, pair in collectives(g, size, DTYPES[flags.dtype]).items():
                compare(g, name, size, pair)
        for wanted in flags.rows:
            rows = wanted + -wanted % g.world_size
            compare(g, "reduce_scatter_norm", 2 * rows * WIDTH, pipeline(g, rows))
        for (k, n), m in itertools.product(LAYERS, ROWS * on_gpu if flags.m is None else flags.m):
            for name, pair in products(g, m, k, n).items():
                compare(g, f"{name} {m} x {k} x {n}", 2 * m * n, pair)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
