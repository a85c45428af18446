"""Attention as separate products and a softmax, for the types and head sizes that the kernels do
not take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._activations import relu2
from ._library import call
from ._matmul import ADDMM, MATMUL
from ._reductions import SOFTMAX


class Keys(NamedTuple):
    """Which keys the queries see: the operator's arguments, as `AttentionOptions` has them. Beside
    `keys_seen`, `causal` promises that no query sees more than it would by the causal rule."""

    key_start: Tensor | None = None
    key_end: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None
    key_order: Tensor | None = None
    keys_seen: Tensor | None = None
    keys_dropped: Tensor | None = None
    causal: bool = True
    window: int | None = None

    @property
    def is_plain(self) -> bool:
        return all(index is None for index in self[:-2])


class _Gather:
    """Brings each row's real keys to the front of a [batch, heads, slots, dim], with zeros behind
    them. Nothing may be packed or dropped, and there is no window."""

    def __init__(self, q: Tensor, k: Tensor, keys: Keys) -> None:
        batch, _, queries, _ = q.shape
        table = keys.block_table if keys.key_order is None else keys.key_order
        self._is_paged = keys.block_table is not None
        page_size = k.shape[1] if self._is_paged else 1
        self.slots = k.shape[2] if table is None else table.shape[1] * page_size
        rows = torch.arange(batch, device=q.device)[:, None]
        start = torch.zeros_like(rows) if keys.key_start is None else keys.key_start[:, None]
        count = (self.slots if keys.key_end is None else keys.key_end[:, None]) - start

        #: [batch, queries]
        self.seen = count.expand(batch, queries)
        if keys.keys_seen is not None:
            self.seen = keys.keys_seen
        elif keys.causal:
            self.seen = (count - torch.arange(queries - 1, -1, -1, device=q.device)).clamp(min=0)

        self._index: tuple[Tensor, Tensor] | None = None
        if not keys.is_plain:
            places = torch.arange(self.slots, device=q.device)
            self._is_unseen = places >= self.seen.amax(1, keepdim=True)
            slot = (start + places).masked_fill(self._is_unseen, 0)
            if table is None:
                self._index = rows, slot
            else:
                page = table.gather(1, slot // page_size).masked_fill(self._is_unseen, 0)
                self._index = (page, slot % page_size) if self._is_paged else (rows, page)

    def _tokens_first(self, x: Tensor) -> Tensor:
        return x if self._is_paged else x.transpose(1, 2)

    def __call__(self, x: Tensor) -> Tensor:
        if self._index is None:
            return x
        gathered = self._tokens_first(x)[self._index]
        return gathered.masked_fill(self._is_unseen[..., None, None], 0).transpose(1, 2)


def _by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """Stacks the queries that share one of k's heads."""
    return x.reshape(len(x), k.shape[1], -1, x.shape[3])


def attention_weights(q: Tensor, k: Tensor, hidden: Tensor, scale: float | None) -> Tensor:
    """In q's type, `_by_key_head`, for a mask [batch, queries, slots] that leaves each a key."""
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    scores = call(ADDMM, q.new_zeros(()), _by_key_head(q, k), k.mT, 0.0, scale, torch.float32)
    scores = scores.view(*q.shape[:3], -1).masked_fill(hidden[:, None], -math.inf)
    return _by_key_head(call(SOFTMAX, scores, -1, None).to(q.dtype), k)


def attention_in_steps(q: Tensor, k: Tensor, v: Tensor, keys: Keys, scale: float | None) -> Tensor:
    """It keeps the laws, since zeros at the end of a chain or a tree change nothing. Its bits are
    not the kernels', and its memory grows with the queries times the keys. Nothing may be empty."""
    gather = _Gather(q, k, keys)
    k, v, seen = gather(k), gather(v), gather.seen[:, None, :, None]
    # A weight of 0 would not keep an infinity or a NaN from the queries that do not see it.
    finite = v.isfinite()
    places = torch.arange(gather.slots, device=q.device)[:, None]
    first_spoiled = places.where(~finite, gather.slots).amin(2, keepdim=True)
    spoiled = first_spoiled.repeat_interleave(q.shape[1] // k.shape[1], 1) < seen
    rounded = attention_weights(q, k, places[:, 0] >= gather.seen.clamp(min=1)[..., None], scale)
    result = call(MATMUL, rounded, v.where(finite, 0), 1, None)
    the_nan = relu2(v.new_full((1,), math.nan))  # with the kernels' bits
    return the_nan.where(spoiled, result.view(*q.shape[:3], -1)).masked_fill(seen == 0, 0)
