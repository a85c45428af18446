"""Which tokens a call of a model has. A token is known by its *key*, a hash of it and the real
tokens before it in its sequence, which no padding, packing, batch or cache changes."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integrations.transformers._states import past_of
from . import _digest

_MOVES = "reorder_cache", "batch_select_indices", "batch_repeat_interleave"
_HISTORY = "_samebits_history"


class Latest(NamedTuple):
    """Of a row's real tokens so far."""

    key: int = 0
    #: Within its sequence.
    position: int = -1
    position_id: int = -1


def _next_key(key: int, token: int) -> int:
    """SplitMix64's finalizer, as a signed number."""
    x = (key * 0x9E3779B97F4A7C15 + token + 1) % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> shift) * factor % 2**64
    return (x ^ x >> 31) - 2**63


def cache_among(values: Iterable[Any]) -> Any:
    """Releases of transformers have several names for it."""
    return next((x for x in values if hasattr(x, "get_seq_length")), None)


def _move_rows(cache: Any, name: str, how: Any) -> Any:
    """Stands in for one of the cache's methods, as in a beam search."""
    rows = getattr(cache, _HISTORY)
    order = torch.arange(len(rows))
    order = order.repeat_interleave(how) if name == _MOVES[2] else order[torch.as_tensor(how).cpu()]
    setattr(cache, _HISTORY, [list(rows[i]) for i in order.tolist()])
    return getattr(type(cache), name)(cache, how)


class Histories:
    """Keeps on each cache, for each of its rows and slots, the latest real token up to there."""

    def __init__(self) -> None:
        self._caches: weakref.WeakSet[Any] = weakref.WeakSet()

    def before(self, cache: Any, batch: int) -> list[list[Latest]]:
        past = int(past_of(cache))
        rows = getattr(cache, _HISTORY, []) if past > 0 else [[] for _ in range(batch)]
        if len(rows) != batch or len(rows[0]) < past:
            raise RuntimeError(
                f"trace: the cache has {past} tokens that the trace has not seen, so it cannot "
                "tell which tokens follow them; fill the cache inside the trace too"
            )
        for row in rows:
            del row[past:]  # the cache may have been cropped
        return rows

    def keep(self, cache: Any, rows: list[list[Latest]]) -> None:
        if cache is not None:
            self._caches.add(cache)
            vars(cache)[_HISTORY] = rows
            vars(cache).update(
                {name: functools.partial(_move_rows, cache, name) for name in _MOVES}
            )

    def forget(self) -> None:
        for cache in self._caches:
            for name in _HISTORY, *_MOVES:
                vars(cache).pop(name, None)


def _real(mask: Any, batch: int, count: int, past: int) -> Tensor:
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next(iter(mask.values())))
    if mask is None:
        return torch.ones(batch, count, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        raise RuntimeError("trace: expected an attention_mask of two or four dimensions")
    first = min(past, mask.shape[-1] - count)
    if mask.dim() == 2:
        return mask[:, first : first + count].expand(batch, -1) != 0
    sees = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0] != 0
    # A real token sees itself and no later one. Padding sees nothing, or everything.
    own = sees[:, :, first : first + count]
    return (own.diagonal(0, 1, 2) & ~own.triu(1).any(2)).expand(batch, -1)


@dataclasses.dataclass
class Tokens:
    """Those of one call, which have [batch, count] places."""

    ids: Tensor
    real: Tensor
    history: list[list[Latest]]
    #: Where sequences begin among all places, if the call says.
    starts: Tensor | None
    position_ids: Tensor | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any], histories: Histories) -> "Tokens":
        ids, given = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if ids is None and given is not None:
            ids = _digest.of_rows(given.detach().flatten(0, 1)).view(given.shape[:2])
        if not isinstance(ids, Tensor) or ids.dim() != 2:
            raise RuntimeError("trace: expected a call with input_ids of shape [batch, tokens]")
        history = histories.before(cache_among(arguments.values()), len(ids))
        real = _real(arguments.get("attention_mask"), len(ids), ids.shape[1], len(history[0]))
        return cls(
            ids, real, history, arguments.get("cu_seq_lens_q"), arguments.get("position_ids")
        )

    def finish(self) -> Tensor:
        """Adds them to the history. Returns [5, real tokens]: each one's place, key, id, position
        in its sequence and position id."""
        (batch, count), past = self.ids.shape, len(self.history[0])
        given = torch.arange(past, past + count) if self.position_ids is None else self.position_ids
        positions = (given[0] if given.dim() == 3 else given).expand(batch, count).tolist()
        starts = set() if self.starts is None else set(self.starts.tolist())
        found = []
        for i, (row, *own) in enumerate(
            zip(self.history, self.ids.tolist(), self.real.tolist(), positions, strict=True)
        ):
            last = row[-1] if row else Latest()
            for place, (token, is_real, position) in enumerate(zip(*own, strict=True), i * count):
                # Positions that go back begin a packed sequence, but not a call with a cache.
                goes_back = is_real and position <= last.position_id and place > i * count
                if goes_back or (past == 0 and place in starts):
                    last = Latest()
                if is_real:
                    last = Latest(_next_key(last.key, token), last.position + 1, position)
                    found.append((place, last.key, token, last.position, position))
                row.append(last)
        return torch.tensor(found, dtype=torch.int64, device="cpu").view(-1, 5).T
