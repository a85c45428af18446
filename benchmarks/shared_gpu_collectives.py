"""Times the collectives with all ranks on one GPU, where no byte crosses a link."""

import argparse
from functools import partial

import torch
from shared_gpu import microseconds

import samebits as sb

WIDTH = 7168


def all_reduce(g: sb.Group, size: int) -> str:
    x = torch.randn(size // 2, dtype=torch.bfloat16, device=g.device)
    call = partial(g.all_reduce, x, out=torch.empty_like(x))
    time = microseconds(g, {"ours": call}, 100 if size < 1 << 22 else 4)["ours"]
    return f"all_reduce of {size >> 10:6} KiB {time:8.1f} us"


def pipeline(g: sb.Group, rows: int, scheme: str, in_heap: bool) -> str:
    x = torch.randn(rows, WIDTH, dtype=torch.bfloat16, device=g.device)
    x = g.empty(x.shape, x.dtype).copy_(x) if in_heap else x
    weight = torch.randn_like(x[0])

    def stages() -> None:
        q = sb.quantize(sb.rms_norm(g.reduce_scatter(x), weight), scheme)
        g.all_gather(q.data)
        g.all_gather(q.scale)

    # Each rank reads all of its x, and writes all rows in FP8. This copy moves as many bytes.
    source = torch.empty(3 * x.numel() // 2, dtype=torch.uint8, device=g.device)
    candidates = {
        "fused": partial(g.reduce_scatter_norm, x, weight, quant=scheme, gather=True),
        "stages": stages,
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    fused, staged, copy = microseconds(g, candidates, 4 if rows > 1000 else 20).values()
    return (
        f"{rows:5} rows, {scheme:5}, x {'in' if in_heap else 'outside':7} the heap: "
        f"fused {fused:6.1f} us, stages {staged:6.1f} us ({staged / fused:.2f}), "
        f"copy {copy:6.1f} us ({copy / fused:.2f})"
    )


def run(g: sb.Group) -> None:
    cases = [partial(all_reduce, g, 1 << shift) for shift in range(12, 27, 2)]
    for rows in 16, 512, 8192:
        cases += [partial(pipeline, g, rows, "token", in_heap) for in_heap in (False, True)]
    cases.append(partial(pipeline, g, 8192, "group", False))
    for case in cases:
        line = case()
        if g.rank == 0:
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world_size", type=int, default=4)
    world_size = parser.parse_args().world_size
    if torch.cuda.device_count() == 0:
        print("The benchmark of ranks on one GPU needs a GPU.")
        return
    sb.launch(run, world_size, device="cuda", timeout=30)


if __name__ == "__main__":
    main()
