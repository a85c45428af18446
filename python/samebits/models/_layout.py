"""How a model is divided among a group's ranks, and the projections that result."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..distributed._group import Group
from ..nn._linear import Linear, RowParallelLinear, replicated
from ..nn._linear_base import Device, LinearBase


class OutputSlice(Linear):
    """Some of a linear layer's output features. Unlike a `ColumnParallelLinear`'s they can be
    another rank's too, and its owner sums the gradient of x, once for all that read it."""

    def __init__(self, features: range, repeated: int | None, group: Group, *others: Any) -> None:
        """`repeated` of its first features are an earlier rank's too. It is None if no rank shares
        any."""
        self._features, self._is_shared = features, repeated is not None
        super().__init__(*others)
        self.group, self._repeated = group, repeated or 0

    def _own(self, whole: Any) -> Any:
        return whole[self._features.start : self._features.stop]

    def _alone(self, part: Tensor) -> Tensor:
        return part.clone(memory_format=torch.contiguous_format)

    def _used(self, parameter: Any) -> Any:
        own = super()._used(parameter)
        if (
            not self._is_shared
            or own is None
            or not (own.requires_grad and torch.is_grad_enabled())
        ):
            return own
        margins = self._features.start, self.out_features - self._features.stop
        whole = F.pad(own, (0, 0) * (own.dim() - 1) + margins)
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

    def column_linear(
        self, inputs: int, outputs: int, bias: bool, own: range, repeated: int | None = None
    ) -> LinearBase:
        """Gives the features in `own`. For `repeated`, see `OutputSlice`."""
        arguments = inputs, outputs, bias, self.device, self.dtype
        if self.group is None:
            return Linear(*arguments)
        return OutputSlice(own, repeated, self.group, *arguments)

    def row_linear(self, inputs: int, outputs: int, bias: bool) -> LinearBase:
        """Takes this rank's features, and sums over the ranks."""
        settings = bias, self.device, self.dtype
        if self.group is None:
            return Linear(inputs, outputs, *settings, shards=self.shards)
        return RowParallelLinear(inputs, outputs, self.group, *settings, shards=self.shards)
