"""How a model is divided among a group's ranks, and the projections that result."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed._group import Group
from ..nn._columns import Columns
from ..nn._linear import Linear, RowParallelLinear, replicated
from ..nn._linear_base import Device, LinearBase


class Rows(NamedTuple):
    """One rank's share of a projection's `total` output features."""

    total: int
    own: range
    #: How many of its first ones an earlier rank has too. It is None if no rank shares any.
    repeated: int | None = None
    #: If shards share any: the runs of its own that they read, one shard's after another's.
    by_shard: tuple[range, ...] | None = None


def _concatenated(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _columns(parts: Sequence[Rows], shards: int) -> Columns:
    runs, widths, first = [], [], 0
    for part in parts:
        read = part.by_shard or (range(len(part.own)),)
        runs += [range(first + run.start, first + run.stop) for run in read]
        widths.append(sum(map(len, read)))
        first += len(part.own)
    return Columns(shards, tuple(widths), tuple(runs) if any(p.by_shard for p in parts) else None)


class OutputSlice(Linear):
    """Some of a linear layer's output features: a run of those of each projection that it joins.
    Unlike a `ColumnParallelLinear`'s they can be another rank's too, and its owner sums the
    gradient of x, once for all that read it."""

    def __init__(self, parts: Sequence[Rows], group: Group, *others: Any) -> None:
        # Where each run starts in the whole, its length, and how many of its rows are repeated.
        self._runs = [
            (sum(p.total for p in parts[:i]) + part.own.start, len(part.own), part.repeated or 0)
            for i, part in enumerate(parts)
        ]
        self._is_shared = any(part.repeated is not None for part in parts)
        super().__init__(*others)
        self.group = group

    def _own(self, whole: Any) -> Any:
        return _concatenated([whole[start : start + length] for start, length, _ in self._runs])

    def _alone(self, part: Tensor) -> Tensor:
        return part.clone(memory_format=torch.contiguous_format)

    def _unrepeated(self, own: Tensor) -> Tensor:
        pieces, first = [], 0
        for _, length, repeated in self._runs:
            pieces.append(own[first + repeated : first + length])
            first += length
        return _concatenated(pieces) if any(run[2] for run in self._runs) else own

    def _in_whole(self, rows: Tensor, runs: list[tuple[int, int]], others: float) -> Tensor:
        """`rows` in these runs of the whole, which have a start and a length."""
        pieces, end = [], 0
        for (start, length), run in zip(runs, rows.split([n for _, n in runs]), strict=True):
            pieces += [rows.new_full((start - end, *rows.shape[1:]), others), run]
            end = start + length
        return torch.cat(
            [*pieces, rows.new_full((self.out_features - end, *rows.shape[1:]), others)]
        )

    def _term_of_whole(self, own: Tensor, others: float = -0.0) -> Tensor:
        runs = [(start + repeated, length - repeated) for start, length, repeated in self._runs]
        return self._in_whole(self._unrepeated(own), runs, others)

    def _used(self, parameter: Any) -> Any:
        own = super()._used(parameter)
        if (
            not self._is_shared
            or own is None
            or not (own.requires_grad and torch.is_grad_enabled())
        ):
            return own
        whole = self._in_whole(own, [run[:2] for run in self._runs], 0.0)
        return self._own(replicated(whole, self.group))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where one rank's part of a model lives. `group` is None for a whole model."""

    group: Group | None
    shards: int
    device: Device = None
    dtype: torch.dtype | None = None

    def own_part(self, count: int) -> range:
        """This rank's share of that many heads or features."""
        rank, ranks = (0, 1) if self.group is None else (self.group.rank, self.group.world_size)
        return range(count * rank // ranks, count * (rank + 1) // ranks)

    def column_linear(self, inputs: int, bias: bool, *parts: Rows) -> LinearBase:
        """Gives this rank's features of each part, one after another."""
        arguments = inputs, sum(part.total for part in parts), bias, self.device, self.dtype
        group = self.group
        layer = Linear(*arguments) if group is None else OutputSlice(parts, group, *arguments)
        layer._columns = _columns(parts, self.shards)
        return layer

    def row_linear(self, inputs: int, outputs: int, bias: bool) -> LinearBase:
        """Takes this rank's features, and sums over the ranks."""
        settings = bias, self.device, self.dtype
        if self.group is None:
            return Linear(inputs, outputs, *settings, shards=self.shards)
        return RowParallelLinear(inputs, outputs, self.group, *settings, shards=self.shards)
