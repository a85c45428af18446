"""`scaled_dot_product_attention`, as `mode()` has it."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops import _attention
from ..ops._attention_steps import Keys, attention_in_steps
from ..ops._library import FLOATS, can_read, require
from ._windows import attention_to_runs

_OP = "scaled_dot_product_attention"
# The other sizes go in steps, which have the bits that they were released with.
_KERNEL_HEAD_SIZES = (64, 128)


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, groups: bool) -> tuple[int, ...] | None:
    """The result's batch dimensions and heads, or None if the arguments are wrong."""
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return None
    shapes = [tuple(x.shape[:-2]) for x in (q, k, v)]
    if groups:
        if not all(shape and shape[-1] and shapes[0][-1] % shape[-1] == 0 for shape in shapes):
            return None
        shapes = [(*shape[:-1], shapes[0][-1]) for shape in shapes]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return None


def _in_four_dimensions(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    x = x[(None,) * (len(batch) + 3 - x.dim())]
    if len(batch) == 1 and x.shape[0] == batch[0]:
        return x
    return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _checked_runs(mask: Tensor, batch: int, queries: int, slots: int) -> _attention.MaskRuns:
    runs = _attention.MaskRuns.of(_OP, mask, batch, queries, slots)
    require(
        runs.holds,
        f"{_OP}: samebits cannot express this mask. Each query has to see one run of the keys that "
        "are not padding, the same for every head",
    )
    if not can_read(mask):
        require(
            (runs.first == 0).all(),
            f"{_OP}: in a graph or under the compiler, a mask cannot start its queries at "
            "different keys; use samebits.attention, with window= or cu_seqlens_q=",
        )
    return runs


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A replacement, as in `_overrides`."""
    if q.dtype not in FLOATS or any((x.dtype, x.device) != (q.dtype, q.device) for x in (k, v)):
        return NotImplemented
    if any(x.is_nested for x in (q, k, v)):
        raise RuntimeError(f"{_OP}: samebits takes no nested tensors; use samebits.attention")
    leading = _leading_shape(q, k, v, enable_gqa) if min(q.dim(), k.dim(), v.dim()) > 1 else None
    if leading is None or 0 in (q.numel(), k.numel(), v.numel()):
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return NotImplemented
    if dropout_p != 0:
        raise RuntimeError(f"{_OP}: dropout_p={dropout_p}; random bits cannot be the same bits")

    queries, slots = q.shape[-2], k.shape[-2]
    batch, heads = leading[:-1], math.prod(leading[-1:])
    q, k, v = (_in_four_dimensions(x, batch) for x in (q, k, v))
    kv_heads = math.lcm(k.shape[1], v.shape[1])
    q, k, v = _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)

    # PyTorch lines the first query up with the first key.
    if is_causal:
        k, v = k[:, :, :queries], v[:, :, :queries]
    keys, runs = Keys(causal=is_causal), None
    if attn_mask is not None:
        attn_mask.expand(*leading, queries, slots)  # raises unless it broadcasts
        mask = _in_four_dimensions(attn_mask, batch)
        if is_causal:
            hidden = False if mask.dtype == torch.bool else -math.inf
            later = mask.new_ones((queries, slots), dtype=torch.bool).triu(1)
            mask = mask.masked_fill(later, hidden)[..., :queries]
        runs = _checked_runs(mask, len(q), queries, k.shape[2])
        keys = runs.as_prefixes()
    elif is_causal and queries > slots:
        seen = torch.arange(1, queries + 1, device=q.device).clamp(max=slots)
        keys = Keys(keys_seen=seen.expand(len(q), queries), causal=False)

    has_kernel = (
        q.dtype in _attention.DTYPES and q.shape[-1] in _KERNEL_HEAD_SIZES and v.shape == k.shape
    )
    if runs is not None and can_read(q) and runs.first.any():
        result = attention_to_runs(q, k, v, runs, scale, has_kernel)
    else:
        result = (_attention.attend if has_kernel else attention_in_steps)(q, k, v, keys, scale)
    return result if len(leading) == 2 else result.reshape(*leading, *result.shape[2:])
