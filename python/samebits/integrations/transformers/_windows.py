"""Caches that drop old keys. Attention counts its tiles from a row's first real key, so it has to
be told how many are gone."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from ...ops._attention import RealKeys
from ...ops._attention_steps import Keys
from ...ops._library import require

_KEEP_ALL = "pass a DynamicCache() made without a config, which keeps every key"


class Ring(StaticLayer):
    """Takes the place of a static cache's layer that has a window. That one shifts all its keys in
    each step, and counts them on the host, where a CUDA graph cannot follow. Here token i is at
    place i % size."""

    is_sliding = True

    def __init__(self, stock: Any) -> None:
        if stock.cumulative_length_int > stock.max_cache_len:
            raise RuntimeError("forward: a stock model has filled the cache; reset it first")
        vars(self).update(vars(stock))
        self.is_croppable = getattr(stock, "_is_croppable", False)

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        slots = torch.arange(k.shape[2], device=k.device) + self.cumulative_length
        self.cumulative_length.add_(k.shape[2])
        return self.write(self.keys, k, slots), self.write(self.values, v, slots)

    def write(self, stored: Any, new: Tensor, slots: Tensor) -> Tensor:
        """Returns what the new tokens attend to. One token overwrites nothing that it sees."""
        size = self.max_cache_len
        seen: Tensor = stored if len(slots) == 1 else torch.cat([stored, new], 2)
        stored.index_copy_(2, slots[-size:] % size, new[:, :, -size:])
        return seen

    def order(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The first token that `update` returned, and the places there of it and the next ones."""
        size, count, past = self.max_cache_len, len(slots), slots[0]
        width = size if count == 1 else size + count
        first = (past + count - width).clamp(min=0)
        tokens = first + torch.arange(width, device=slots.device)
        if count == 1:
            return first, tokens % size
        new_or_unused = torch.where(tokens < past + count, size + tokens - past, tokens - count)
        return first, torch.where(tokens < past, tokens % size, new_or_unused)

    def get_mask_sizes(self, *_: Any) -> NoReturn:
        raise RuntimeError("the cache has been used by a converted model; make a new one")


_KNOWN = Ring, DynamicSlidingWindowLayer


def use_rings(cache: Any) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) is StaticSlidingWindowLayer:
            cache.layers[index] = Ring(layer)
        elif getattr(layer, "is_sliding", False) and type(layer) not in _KNOWN:
            raise RuntimeError(
                f"forward: the cache has a {type(layer).__name__}, and samebits cannot tell which "
                f"keys that drops; {_KEEP_ALL}"
            )


def held_keys(
    stored: Any, k: Tensor, slots: Tensor, past: Any, mask: Tensor | None, window: int | None
) -> Keys | None:
    """Of the k that a cache's layer with a window has returned, or None if that is every key.
    `slots` are the new tokens' numbers, after `past` earlier ones."""
    batch, _, width, _ = k.shape
    first, places = (
        stored.order(slots) if isinstance(stored, Ring) else (past + len(slots) - width, None)
    )
    if places is None and first == 0:
        return None
    if mask is not None and mask.dim() == 4:
        raise RuntimeError(
            "forward: a mask of four dimensions cannot say how many keys the cache has dropped; "
            f"give one of two dimensions, or {_KEEP_ALL}"
        )
    tokens = first + torch.arange(width, device=slots.device)
    real, dropped = (tokens <= slots[-1]).expand(batch, -1), tokens[0].expand(batch)
    if mask is not None:
        mask = mask.expand(batch, -1) != 0
        real = real & mask.index_select(1, tokens.clamp(max=mask.shape[1] - 1))
        dropped = (mask & (torch.arange(mask.shape[1], device=mask.device) < first)).sum(1)
    order, counts = RealKeys.of(real)
    seen = counts.index_select(1, slots - first)
    if mask is not None or window is None or width - len(slots) < window - 1:
        earlier = (real & (tokens < slots[0])).sum(1)
        is_enough = (dropped == 0) | (earlier == seen[:, -1])  # or the new ones are all padding
        require(
            (is_enough if window is None else is_enough | (earlier >= window - 1)).all(),
            "forward: the cache has dropped keys that a token still sees, since it is too small or "
            "has padding among its latest keys; pad on the left, or from the first turn on "
            f"{_KEEP_ALL}",
        )
    order = order if places is None else places[order]
    return Keys(key_end=seen[:, -1], key_order=order, keys_seen=seen, keys_dropped=dropped)
