"""Attention with a window, a cap or other head sizes, beside one of PyTorch's back ends.

That is cuDNN, or with SAMEBITS_PORTABLE=1 FlashAttention 2, which uses mma.sync too.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import gpu_microseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits as sb

IS_PORTABLE = os.environ.get("SAMEBITS_PORTABLE") == "1"
PEER = SDPBackend.FLASH_ATTENTION if IS_PORTABLE else SDPBackend.CUDNN_ATTENTION
# batch, queries, keys, head size
PORTABLE_SHAPES = [
    (4, 4096, 4096, 128),
    (1, 16384, 16384, 128),
    (16, 512, 512, 128),
    (4, 4096, 4096, 64),
]
SHAPES = [
    *(PORTABLE_SHAPES if IS_PORTABLE else [(1, 16384, 16384, 256), (16, 512, 512, 256)]),
    (4, 4096, 4096, 96),
    (4, 4096, 4096, 256),
    (1, 1, 8192, 128 if IS_PORTABLE else 256),
    (64, 1, 4096, 128 if IS_PORTABLE else 256),
]
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "a window of 1024": {"window": 1024},
    "a soft cap": {"softcap": 50.0},
}


def peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(PEER):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def inputs_of(batch: int, queries: int, keys: int, dim: int) -> list[Tensor]:
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    heads = 32 if dim <= 128 else 16
    return [random(batch, heads, queries, dim), *random(2, batch, 8, keys, dim)]


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, inputs[0])


def timed(functions: dict[str, Any], shape: tuple[int, ...]) -> list[dict[str, float]]:
    """Forward, and for prefill forward and backward. Decode's keys do not stay in L2."""
    is_decode = shape[1] == 1
    sets = [inputs_of(*shape) for _ in range(4 if is_decode else 1)]
    passes = [functions]
    if not is_decode:
        passes.append({name: partial(with_gradients, f) for name, f in functions.items()})
    return [
        gpu_microseconds({n: [partial(f, *x) for x in sets] for n, f in own.items()}, rounds=5)
        for own in passes
    ]


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds")
    print(f"| Batch, queries, keys, head size | {PEER.name} | samebits | Both with the backward |")
    for shape in SHAPES:
        inputs = inputs_of(*shape)
        ours, theirs = sb.attention(*inputs).float(), peer(*inputs).float()
        if not (ours - theirs).norm() < 1e-2 * theirs.norm():
            raise RuntimeError("the results disagree")
        cells = (
            f"{t['peer']:.1f} | {t['ours']:.1f} ({t['peer'] / t['ours']:.2f})"
            for t in timed({"peer": peer, "ours": sb.attention}, shape)
        )
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)
    print("| Shape | Variant | Forward (share of full attention's time) | With the backward |")
    variants = {name: partial(sb.attention, **options) for name, options in VARIANTS.items()}
    for shape in (1, 16384, 16384, 128), (1, 16384, 16384, 256), (8, 1, 16384, 128):
        times = timed(variants, shape)
        for name in VARIANTS:
            cells = (f"{t[name]:.1f} ({t[name] / t['full']:.2f})" for t in times)
            print(f"| {shape} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
