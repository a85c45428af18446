"""What the layers of a converted model share during one call of it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from ._attention import attend
from ._attention_steps import Keys

# The caches that have keys which autograd could not record, though it was recording their call.
_cut_off: weakref.WeakSet[Any] = weakref.WeakSet()


def cache_in(arguments: dict[str, Any]) -> Any:
    """transformers has had two names for it."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


class Step:
    """Like `Angles`, it is no tuple or dataclass, which wrappers would copy.

    `slots` are the new tokens' places in the cache. For packed rows that have padding too,
    `real_first` is the order that brings the real tokens to the front.
    """

    def __init__(
        self, keys: Keys, slots: Tensor, cache: Any, real_first: Tensor | None = None
    ) -> None:
        self.keys, self._slots, self._real_first = keys, slots, real_first
        self._records = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        self._follows_a_cut = self._records and cache is not None and cache in _cut_off
        self._earlier: dict[int, tuple[Any, Any]] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, cache: Any, layer: int
    ) -> Tensor:
        """All are [batch, tokens, heads, dim], and k and v go into the cache."""
        seen = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            seen = self._with_past(cache, layer, *seen)
        if self.keys.cu_seqlens_q is None:
            return attend(q.transpose(1, 2), *seen, self.keys, scale).transpose(1, 2)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        if self._real_first is not None:
            k, v = k[self._real_first], v[self._real_first]
        return attend(q.flatten(0, 1), k, v, self.keys, scale).view(q.shape)

    def _with_past(self, cache: Any, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A checkpointed layer runs again in the backward, and must not add its tokens twice."""
        if layer in self._earlier:
            return self._again(cache, layer, k, v)
        if self._records:
            stored = cache.layers[layer] if layer < len(cache.layers) else None
            self._earlier[layer] = getattr(stored, "keys", None), getattr(stored, "values", None)
            if not torch.is_grad_enabled():
                _cut_off.add(cache)
        k, v = cache.update(k, v, layer)
        return k, v

    def _again(self, cache: Any, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._follows_a_cut:
            raise RuntimeError(
                "backward: reentrant checkpointing has kept no gradient for the keys that an "
                "earlier call put in the cache; use the other kind, or fill it under no_grad"
            )
        keys, values = self._earlier[layer]
        if isinstance(cache, StaticCache):
            stored: Any = cache.layers[layer]
            keys, values = stored.keys.detach(), stored.values.detach()
            return keys.index_copy(2, self._slots, k), values.index_copy(2, self._slots, v)
        if keys is None or keys.numel() == 0:
            return k.contiguous(), v.contiguous()
        return torch.cat([keys, k], 2), torch.cat([values, v], 2)
