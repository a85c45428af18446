"""Times the three routes from a row-parallel FP8 GEMM to the next norm's quantized result, with all
ranks on one GPU. Where they cross are the thresholds of samebits/models/_fp8/_sums.py."""

import argparse
import itertools

import torch
from shared_gpu import microseconds

import samebits as sb

SHARDS = 8
# Qwen3-8B's o_proj and down_proj.
HIDDEN, INPUTS = 4096, (4096, 12288)
ROWS = [16, 64, 256, 512, 1024, 2048, 8192]
# Of weights, so that none stays in L2.
BYTES = 120e6


def times(g: sb.Group, m: int, weights: list[sb.Quantized]) -> dict[str, float]:
    x = sb.quantize(torch.randn(m, weights[0].shape[1], device=g.device).bfloat16(), "group")
    whole = torch.randn(m, HIDDEN, dtype=torch.bfloat16, device=g.device)
    own, gain = whole.chunk(g.world_size)[g.rank], torch.ones_like(whole[0])
    weight = itertools.cycle(weights).__next__

    def all_reduce() -> object:
        y = g.linear_all_reduce(x, weight(), shards=SHARDS)
        return sb.add_rms_norm(y, whole, gain, quant="group")

    def scattered() -> object:
        partial = sb.linear(x, weight(), shards=SHARDS // g.world_size)
        return g.reduce_scatter_norm(partial, gain, residual=own, quant="group", gather=True)

    def overlapped() -> object:
        rows = g.linear_reduce_scatter(x, weight(), shards=SHARDS)
        y, _ = sb.add_rms_norm(rows, own, gain, quant="group")
        return g.all_gather(y.data), g.all_gather(y.scale)

    routes = {route.__name__: route for route in (all_reduce, scattered, overlapped)}
    return microseconds(g, routes, 3 if m > 1024 else 16, rounds=5)


def run(g: sb.Group) -> None:
    for k in INPUTS:
        shape = HIDDEN, k // g.world_size
        weights = [
            sb.quantize(torch.randn(shape, device=g.device), "block")
            for _ in range(1 + int(BYTES / (HIDDEN * k)))
        ]
        for m in ROWS:
            shown = "".join(f"{time:12.1f}" for time in times(g, m, weights).values())
            if g.rank == 0:
                print(f"{k:6}{m:6}{shown}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world_size", type=int, nargs="+", default=[2, 4], choices=[2, 4, 8])
    world_sizes = parser.parse_args().world_size
    if torch.cuda.device_count() == 0:
        print("The benchmark of ranks on one GPU needs a GPU.")
        return
    for world_size in world_sizes:
        print(f"{world_size} ranks; microseconds")
        print("     K     M  all-reduce   scattered  overlapped")
        sb.launch(run, world_size, device="cuda", timeout=30)


if __name__ == "__main__":
    main()
