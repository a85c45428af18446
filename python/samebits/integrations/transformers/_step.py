"""What the layers of a converted model share during one call of it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from ..._torch_compat import is_in_backward
from ...distributed._collective_ops import REQUIRE_ALIKE
from ...distributed._group import Group
from ...models._decoder import Heads
from ...models._delta_net import DeltaInputs
from ...ops._attention import attend
from ...ops._attention_steps import Keys
from ...ops._library import call
from ._states import Sequences
from ._windows import Ring, held_keys

# The caches that have keys which autograd could not record, though it was recording their call.
_cut_off: weakref.WeakSet[Any] = weakref.WeakSet()
# Those that hold several sequences in a row.
_packed: weakref.WeakSet[Any] = weakref.WeakSet()


def cache_in(arguments: dict[str, Any]) -> Any:
    """transformers has had two names for it."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def require_alike(group: Group, **inputs: Tensor) -> None:
    """Ranks that sum their parts of different tokens would all get garbage."""
    integers = []
    for x in inputs.values():
        if x.dim() > 2:  # a number for each token, of which the host can afford a copy
            x = x.detach().contiguous()
            x = x.view(torch.int16) if x.is_floating_point() else x
            x = (x * torch.arange(1, x.shape[-1] + 1, dtype=torch.int32, device=x.device)).sum(-1)
        integers.append(x.to(group.device))
    call(REQUIRE_ALIKE, " ".join(inputs), integers, group._number, group.world_size)


def refuse_packed_cache(cache: Any, past: int | Tensor, mask: Tensor | None) -> None:
    """Unless the mask picks from it, a new token would see every sequence that is there."""
    if torch.compiler.is_compiling() or cache is None or cache not in _packed:
        return
    if past == 0:
        _packed.discard(cache)
    elif mask is None or (mask.dim() == 2 and mask.all()):
        raise RuntimeError(
            "forward: the cache holds packed rows, which cannot be continued; "
            "give each sequence a row of its own"
        )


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
        self.comparers: Group | None = None
        #: Whether the host knows that some row has several sequences.
        self.is_packed = False
        #: How many tokens the cache had, and the mask that the model was given.
        self.past: int | Tensor = 0
        self.mask: Tensor | None = None
        #: For a hybrid model.
        self.sequences: Sequences | None = None
        #: For `samebits.Gradients`.
        self.exact: Any = None
        self._held: dict[tuple[int | None, int], Keys | None] = {}
        self._earlier: dict[int, tuple[Any, Any]] = {}

    def compare_once(self, x: Tensor) -> None:
        """Of the first layer's input."""
        if (group := self.comparers) is not None:
            self.comparers = None
            require_alike(group, embeddings=x)

    def attend(self, heads: Heads, cache: Any, layer: int) -> Tensor:
        """The finished k and v go into the cache."""

        def attended(q: Tensor, k: Tensor, v: Tensor, keys: Keys) -> Tensor:
            keys = keys._replace(window=heads.window)
            return attend(q, k, v, keys, heads.scale, softcap=heads.softcap, sinks=heads.sinks)

        q, k, v = heads.finished()
        seen = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            seen = self._with_past(cache, layer, *seen)
        if self.keys.cu_seqlens_q is None:
            keys = self._keys_among(seen[0], cache, layer, heads.window)
            return attended(q.transpose(1, 2), *seen, keys).transpose(1, 2)
        if cache is not None and self.is_packed:
            _packed.add(cache)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        if self._real_first is not None:
            k, v = k[self._real_first], v[self._real_first]
        return attended(q.flatten(0, 1), k, v, self.keys).view(q.shape)

    def mix(self, inputs: DeltaInputs, cache: Any, layer: int) -> Tensor:
        assert self.sequences is not None
        if cache is not None and self.is_packed:
            _packed.add(cache)
        return self.sequences.mix(inputs, cache, layer)

    def _keys_among(self, k: Tensor, cache: Any, layer: int, window: int | None) -> Keys:
        """For the k that the cache has returned. Layers that drop the same keys share the work."""
        stored = None if cache is None else cache.layers[layer]
        if stored is None or not stored.is_sliding or len(self._slots) * len(k) == 0:
            return self.keys
        kind = window, stored.get_max_length()
        if kind not in self._held:
            self._held[kind] = held_keys(stored, k, self._slots, self.past, self.mask, window)
        held = self._held[kind]
        return self.keys if held is None else held

    def _with_past(self, cache: Any, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A checkpointed layer runs again in the backward, and must not add its tokens twice."""
        if layer in self._earlier and is_in_backward():
            return self._again(cache, layer, k, v)
        if self._records:
            stored = cache.layers[layer] if layer < len(cache.layers) else None
            if isinstance(stored, Ring) and not stored.is_initialized:
                stored.lazy_initialization(k, v)
            earlier: Any = getattr(stored, "keys", None), getattr(stored, "values", None)
            if isinstance(stored, Ring):  # which is about to overwrite some
                earlier = earlier[0].detach().clone(), earlier[1].detach().clone()
            self._earlier[layer] = earlier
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
        stored: Any = cache.layers[layer]
        if isinstance(stored, Ring):
            slots = self._slots
            return stored.write(keys.clone(), k, slots), stored.write(values.clone(), v, slots)
        if isinstance(cache, StaticCache):
            keys, values = stored.keys.detach(), stored.values.detach()
            return keys.index_copy(2, self._slots, k), values.index_copy(2, self._slots, v)
        if keys is None or keys.numel() == 0:
            return k.contiguous(), v.contiguous()
        return torch.cat([keys, k], 2), torch.cat([values, v], 2)


class CachedStore:
    """The decoder's `KeyStore` and `StateStore`, over the cache that a layer was given, if any."""

    def __init__(self, step: Step, cache: Any) -> None:
        self._step, self._cache = step, cache

    def attend(self, layer: int, heads: Heads) -> Tensor:
        return self._step.attend(heads, self._cache, layer)

    def mix(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return self._step.mix(inputs, self._cache, layer)
