"""Times every row kernel with every quantizer, beside a device copy and torch.compile."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import gpu_microseconds
from torch import Tensor
from torch.utils._pytree import tree_leaves

import samebits as sb

SCHEMES = ["plain", "static", "tensor", "token", "group", "block", "mxfp8"]
MANY, FEW, WIDTH = 8192, 16, 7168


def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


# Ours, the formula with any further results, and the widths of their inputs. None is a weight.
OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any], list[int | None]]] = {
    "quantize": (sb.quantize, lambda x: [x], [WIDTH]),
    "relu2": (sb.relu2, lambda x: [x.relu().square()], [10240]),
    "silu_mul": (sb.silu_mul, lambda x: [F.silu(x[:, :WIDTH]) * x[:, WIDTH:]], [2 * WIDTH]),
    "rms_norm": (sb.rms_norm, lambda x, w: [norm(x, w)], [WIDTH, None]),
    "add_rms_norm": (
        sb.add_rms_norm,
        lambda x, r, w: [norm(x + r, w), x + r],
        [WIDTH, WIDTH, None],
    ),
}


def quantize(y: Tensor, quant: Tensor | str) -> tuple[Tensor, Tensor]:
    rows, width = y.shape
    tiles = {
        "token": (1, width),
        "group": (1, 128),
        "block": (min(rows, 128), 128),
        "mxfp8": (1, 32),
    }
    down, across = tiles.get(quant, y.shape) if isinstance(quant, str) else y.shape
    wide = y.float().view(rows // down, down, width // across, across)
    if isinstance(quant, Tensor):
        scale = quant
    else:
        scale = wide.abs().amax((1, 3), keepdim=True) / 448
        scale = (
            scale.log2().ceil().clamp(min=-127).exp2() if quant == "mxfp8" else scale.clamp(1e-8)
        )
    return (wide * scale.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn).view(y.shape), scale


def compiled(formula: Callable[..., Any], quant: Tensor | str | None) -> Callable[..., Any]:
    def fused(*inputs: Tensor) -> Any:
        y, *others = formula(*inputs)
        return y if quant is None else quantize(y, quant), others

    torch.compiler.reset()
    return torch.compile(fused, fullgraph=True, dynamic=False)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def measure(name: str, scheme: str, rows: int, compiles: bool) -> dict[str, float]:
    """The times, and what as many bytes would take at a copy's rate."""
    ours, formula, widths = OPERATIONS[name]
    quant = {"plain": None, "static": torch.tensor([0.02], device="cuda")}.get(scheme, scheme)
    sets = [[random(rows, w) if w else random(WIDTH) for w in widths] for _ in range(2)]
    read, written = (
        sum(t.nbytes for t in ts) for ts in (sets[0], tree_leaves(ours(*sets[0], quant=quant)))
    )
    moved = read * (2 if scheme == "tensor" else 1) + written
    source, copy = random(2, rows, WIDTH), random(rows, WIDTH)
    repeats = 3 if rows == MANY else 50
    calls = {
        "ours": [partial(ours, *inputs, quant=quant) for inputs in sets] * repeats,
        "copy": [partial(copy.copy_, half) for half in source] * repeats,
    }
    if compiles:
        peer = compiled(formula, quant)
        calls["compiled"] = [partial(peer, *inputs) for inputs in sets] * repeats
    times = gpu_microseconds(calls)
    times["copy"] *= moved / (2 * copy.nbytes)
    return {"compiled": torch.nan, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("The row kernels' benchmark needs a GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print(f"{'':20}{MANY:5} rows: ours, compiled, of a copy's rate; {FEW} rows: ours, compiled")
    for name in arguments.operations:
        for scheme in arguments.schemes:
            if (name, scheme) == ("quantize", "plain"):
                continue
            many, few = (measure(name, scheme, rows, arguments.compile) for rows in (MANY, FEW))
            print(
                f"{name:13}{scheme:7}{many['ours']:16.1f}{many['compiled']:10.1f}"
                f"{many['copy'] / many['ours']:18.2f}{few['ours']:16.2f}{few['compiled']:10.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
