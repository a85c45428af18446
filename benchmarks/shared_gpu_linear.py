"""Times the fused products beside `linear` and the collective, with all ranks on one GPU."""

import argparse
import itertools
import statistics

import torch
from shared_gpu import LAYERS, ROWS, microseconds

import samebits as sb

SHARDS = 8
# Of weights, so that none stays in L2.
BYTES = 120e6


def speeds(g: sb.Group, m: int, weights: torch.Tensor) -> tuple[float, float]:
    """Of the reduce-scatter and the all-reduce."""
    _, n, k = weights.shape
    x = torch.randn(m, k, dtype=torch.bfloat16, device=g.device)
    weight = itertools.cycle(weights).__next__
    own_shards = SHARDS // g.world_size
    candidates = {
        "scatter": lambda: g.reduce_scatter(sb.linear(x, weight(), shards=own_shards)),
        "fused scatter": lambda: g.linear_reduce_scatter(x, weight(), shards=SHARDS),
        "reduce": lambda: g.all_reduce(sb.linear(x, weight(), shards=own_shards)),
        "fused reduce": lambda: g.linear_all_reduce(x, weight(), shards=SHARDS),
    }
    times = list(microseconds(g, candidates, 3 if m * n * k > 2e10 else 16, rounds=5).values())
    scatter, reduce = times[0] / times[1], times[2] / times[3]
    if g.rank == 0:
        shown = " ".join(f"{time:9.1f}" for time in times)
        print(f"{k:5} {n:5} {m:5} {shown} {scatter:8.2f} {reduce:8.2f}", flush=True)
    return scatter, reduce


def run(g: sb.Group) -> list[tuple[float, float]]:
    results = []
    for k, n in LAYERS:
        copies = 1 + int(BYTES / g.world_size / (2 * n * k))
        weights = torch.randn(copies, n, k, dtype=torch.bfloat16, device=g.device)
        results += [speeds(g, m, weights) for m in ROWS]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world_size", type=int, nargs="+", default=[2, 4], choices=[2, 4, 8])
    world_sizes = parser.parse_args().world_size
    if torch.cuda.device_count() == 0:
        print("The benchmark of ranks on one GPU needs a GPU.")
        return
    for world_size in world_sizes:
        print(f"{world_size} ranks; microseconds, then the fused kernels' speed")
        print("    K     N     M   scatter     fused    reduce     fused  scatter   reduce")
        results = sb.launch(run, world_size, device="cuda", timeout=30)[0]
        for name, found in zip(("scatter", "reduce"), zip(*results, strict=True), strict=True):
            mean = statistics.geometric_mean(found)
            print(f"{name}: {mean:.2f} as a geometric mean, and {min(found):.2f} at worst")


if __name__ == "__main__":
    main()
