"""Attention's gradients. They recompute the weights, a block of queries at a time.

PyTorch's fused backward kernels would be faster, but they sum with atomics and so do not repeat.
This is one operator to the compiler, since its loops follow the lengths.
"""

from typing import Any

import torch
from torch import Tensor

from ._attention_steps import Gather, Keys, by_key_head, scale_of, weights
from ._library import call
from ._matmul import ADDMM, MATMUL
from ._registration import on_one_device

_MOST_SCORES = 1 << 27  # at a time

Three = tuple[Tensor, Tensor, Tensor]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In fp32. The fast kernel wants a's rows contiguous."""
    result: Tensor = call(MATMUL, a.contiguous(), b, 1, torch.float32)
    return result


def _of_block(gradient: Tensor, qkv: Three, p: Tensor) -> Three:
    """Without the scale, for queries `by_key_head`. It overwrites their weights."""
    q, k, v = qkv
    of_v = _product(gradient.mT, p).mT
    mean = (gradient * _product(p, v)).sum(-1, keepdim=True)
    wide = torch.float32 if q.dtype == torch.float16 else None  # for its range
    of_scores = p.mul_(call(ADDMM, mean, gradient, v.mT, -1.0, 1.0, wide))
    return _product(of_scores, k), _product(q.mT, of_scores).mT, of_v


def _add_padded(totals: Three, gradient: Tensor, qkv: Three, keys: Keys, scale: float) -> None:
    q, k, v = qkv
    if q.numel() == 0 or k.numel() == 0:
        return
    gather = Gather(q, k, keys)
    k, v = gather(k), gather(v)
    is_blind = gather.seen[:, None, :, None] == 0
    q, gradient = q.masked_fill(is_blind, 0), gradient.masked_fill(is_blind, 0)
    of_k, of_v = (k.new_zeros(k.shape, dtype=torch.float32) for _ in range(2))
    batch, heads, queries, _ = q.shape
    step = max(_MOST_SCORES // max(batch * heads * gather.slots, 1) // 8 * 8, 8)
    for first in range(0, queries, step):
        block = slice(first, first + step)
        end = gather.slots - (max(queries - block.stop, 0) if keys.causal else 0)
        if end <= 0:
            continue
        own_q, own_k, own_v = q[:, :, block], k[:, :, :end], v[:, :, :end]
        least = max(end - own_q.shape[2] * keys.causal, 0) if keys.is_plain else 0
        p = weights(own_q, own_k, gather.seen[:, block], scale, least)
        stacked = by_key_head(own_q, k), own_k, own_v
        parts = _of_block(by_key_head(gradient[:, :, block], k), stacked, p)
        totals[0][:, :, block] = parts[0].view(own_q.shape) * scale
        of_k[:, :, :end].add_(parts[1], alpha=scale)
        of_v[:, :, :end].add_(parts[2])
    gather.add_back(totals[1], of_k)
    gather.add_back(totals[2], of_v)


def _add_packed(totals: Three, gradient: Tensor, qkv: Three, keys: Keys, scale: float) -> None:
    """A row at a time, which waits for the device."""
    of_q, of_k = (None if t is None else t.tolist() for t in (keys.cu_seqlens_q, keys.cu_seqlens_k))

    def own(x: Tensor, offsets: list[int] | None, row: int) -> Tensor:
        if offsets is None:
            return x[row : row + 1]
        return x[offsets[row] : offsets[row + 1]].transpose(0, 1)[None]

    def cut(tensors: Three, row: int) -> Three:
        k, v = (x if keys.block_table is not None else own(x, of_k, row) for x in tensors[1:])
        return own(tensors[0], of_q, row), k, v

    for row in range(len(of_q or of_k or ()) - 1):
        if of_q is not None and of_q[row] == of_q[row + 1]:
            continue
        start, end, _, _, table = (None if t is None else t[row : row + 1] for t in keys[:5])
        if end is None and keys.cu_seqlens_k is not None:
            end = keys.cu_seqlens_k[row : row + 2].diff()
        seen = keys.keys_seen
        if seen is not None:
            seen = seen[row : row + 1] if of_q is None else seen[:, of_q[row] : of_q[row + 1]]
        padded = Keys(
            start, end, block_table=table, keys_seen=seen, causal=keys.causal and seen is None
        )
        _add_padded(cut(totals, row), own(gradient, of_q, row), cut(qkv, row), padded, scale)


def _gradients(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Three:
    keys, scale = Keys(*settings[:-1]), scale_of(q, settings[-1])
    of_k, of_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    of_q = q.new_zeros(q.shape)
    add = _add_padded if keys.cu_seqlens_q is None and keys.cu_seqlens_k is None else _add_packed
    add((of_q, of_k, of_v), gradient, (q, k, v), keys, scale)
    return of_q, of_k.to(k.dtype), of_v.to(v.dtype)


GRADIENTS = torch.library.custom_op(
    "samebits::attention_gradients",
    _gradients,
    mutates_args=(),
    schema="(Tensor gradient, Tensor q, Tensor k, Tensor v, "
    + "".join(f"Tensor? {name}, " for name in Keys._fields[:-1])
    + "bool causal, float? scale) -> (Tensor, Tensor, Tensor)",
)
GRADIENTS.register_fake(
    on_one_device(
        torch.ops.samebits.attention_gradients.default,
        lambda _, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]),
    )
)
