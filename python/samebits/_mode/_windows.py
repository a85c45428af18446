"""Attention under a mask that hides a query's earliest keys, as a sliding window does.

A decode step shows neither how many keys its cache has dropped, nor which hidden ones are padding.
It counts its tiles from the first key that it sees. So for prefill to have decode's bits, each
query here attends to its own run of keys as to a whole sequence.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._attention import MaskRuns, attend
from ..ops._attention_steps import Keys, attention_in_steps, attention_weights
from ..ops._library import call
from ..ops._matmul import MATMUL

# In steps, each query gets a copy of its keys. This many values are copied at a time.
_MOST_COPIED = 1 << 25


def _by_kernel(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, *runs: Any) -> Tensor:
    """A row of the batch is one page."""
    first, end, scale = runs
    keys = Keys(key_start=first, key_end=end, block_table=rows[:, None], causal=False)
    return attend(q, k.transpose(1, 2), v.transpose(1, 2), keys, scale)


def _in_steps(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, *runs: Any) -> Tensor:
    """A key is one page."""
    first, end, scale = runs
    places = torch.arange(int((end - first).max()), device=q.device)
    first, counts = rows * k.shape[2] + first, end - first
    at_once = max(_MOST_COPIED // (len(places) * k.shape[1] * k.shape[3]), 1)
    k, v = (x.transpose(1, 2).flatten(0, 1)[:, None] for x in (k, v))
    results = []
    for own, start, count in zip(*(x.split(at_once) for x in (q, first, counts)), strict=True):
        keys = Keys(key_end=count, block_table=start[:, None] + places, causal=False)
        results.append(attention_in_steps(own, k, v, keys, scale))
    return torch.cat(results)


class _EachAlone(torch.autograd.Function):
    """Its gradient is that of the same attention as products over the whole row."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, end: Tensor, *settings: Any
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, first, end)
        ctx.scale, route = settings
        batch, _, queries, _ = q.shape
        rows = torch.arange(batch, device=q.device).repeat_interleave(queries)
        alone = q.transpose(1, 2).flatten(0, 1)[:, :, None]
        result: Tensor = route(alone, k, v, rows, first.flatten(), end.flatten(), ctx.scale)
        return result.reshape(batch, queries, q.shape[1], -1).transpose(1, 2).contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, first, end = ctx.saved_tensors
        places = torch.arange(inputs[1].shape[2], device=first.device)
        hidden = (places < first[..., None]) | (places >= end.maximum(first + 1)[..., None])
        is_blind = (first == end)[:, None, :, None]
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in inputs)
            weights = attention_weights(q.masked_fill(is_blind, 0), k, hidden, ctx.scale)
            result = call(MATMUL, weights, v, 1, None).view(gradient.shape)
        found = torch.autograd.grad(result, (q, k, v), gradient.masked_fill(is_blind, 0))
        return *found, None, None, None, None


def attention_to_runs(
    q: Tensor, k: Tensor, v: Tensor, runs: MaskRuns, scale: float | None, has_kernel: bool
) -> Tensor:
    """Some query has to see a key."""
    order, counts = runs.real
    is_unseen = torch.arange(order.shape[1], device=q.device) >= counts[:, -1:]
    k, v = (
        x.take_along_dim(order[:, None, :, None], 2).masked_fill(is_unseen[:, None, :, None], 0)
        for x in (k, v)
    )
    route: Callable[..., Tensor] = _by_kernel if has_kernel else _in_steps
    result: Tensor = _EachAlone.apply(q, k, v, runs.first, runs.end, scale, route)
    return result
