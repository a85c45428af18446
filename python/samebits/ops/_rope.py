"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from ._library import call
from ._registration import Gradients, fake_like, operator


def rope(
    q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor, *, factor: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Rotary position embedding (RoPE) of queries and keys.

    q and k are [batch, tokens, heads, dim] or [tokens, heads, dim], and may differ in their heads.
    `positions` is int32 or int64, and broadcasts to [batch, tokens] or [tokens].

    `frequencies` is n values in fp32. Values i and i + n of each head turn together by
    `position * frequencies[i]` radians. If 2 * n is less than dim, the remaining values are copied,
    which is partial rotation. `factor` multiplies the cosines and sines, as YaRN does.
    """
    if q.dim() not in (3, 4) or k.dim() != q.dim() or k.shape[-1] != q.shape[-1]:
        raise RuntimeError(
            f"rope: q has shape {list(q.shape)} and k has shape {list(k.shape)}; expected "
            "[batch, tokens, heads, dim] or [tokens, heads, dim], with the same dim"
        )
    if frequencies.dim() != 1 or not 0 < 2 * len(frequencies) <= q.shape[-1]:
        raise RuntimeError(
            f"rope: frequencies has shape {list(frequencies.shape)}; "
            f"expected 1 to {q.shape[-1] // 2} values, one for each pair that turns"
        )
    rows = q.shape[:-2]
    sizes = zip(positions.shape[::-1], rows[::-1], strict=False)
    if positions.dim() > len(rows) or any(given not in (1, size) for given, size in sizes):
        raise RuntimeError(
            f"rope: positions has shape {list(positions.shape)}; expected {list(rows)}"
        )
    if frequencies.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("rope: frequencies requires a gradient, and gets none; detach it")
    if q.dim() == 3:
        q, k = rope(q[None], k[None], positions, frequencies, factor=factor)
        return q[0], k[0]
    q, k = call(ROPE, q, k, positions.expand(rows), frequencies, factor)
    return q, k


def _fake_rope(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return fake_like(q), fake_like(k)


def _keep_angles(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.factor = inputs[4]


def _backward_rope(ctx: Any, of_q: Tensor, of_k: Tensor) -> Gradients:
    positions, frequencies = ctx.saved_tensors
    return *call(ROPE, of_q, of_k, positions, -frequencies, ctx.factor), None, None, None


ROPE = operator("rope", _fake_rope, _backward_rope, _keep_angles)
ROPE_AND_CACHE = operator("rope_and_cache", fake_like)
