"""Linear layers, whole or divided among a group's ranks."""

from typing import Any

import torch
from torch import Tensor

from ..distributed import _collective_ops as collectives
from ..distributed._group import Group
from ..ops import _matmul
from ..ops._library import is_traced
from ..ops._quantized import SHARING, Quantized
from ._accumulator import accumulator_of
from ._exact_linear import shared_input
from ._linear_base import Device, LinearBase


def placement(device: Device, group: Group) -> Device:
    if device is not None:
        return device
    return "meta" if torch.get_default_device().type == "meta" else group.device


def replicated(x: Tensor, group: Group | None, widens: bool = True) -> Tensor:
    """For what every rank has and uses for its own part of a layer: its gradient is their sum,
    which is worked out in fp32 if it `widens`."""
    if group is None or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    result: Tensor = collectives.REPLICATED(x, group._number, group.world_size, widens)
    return result


def for_projections(owner: Any, x: Tensor) -> Tensor:
    """The x that the owner's layers read, each for this rank's output features."""
    return shared_input(x) if accumulator_of(owner) else replicated(x, owner.group)


def summed(x: Tensor, group: Group | None) -> Tensor:
    """For the ranks' terms of what every rank then uses for the same loss. It may overwrite x."""
    if group is None:
        return x
    if not is_traced(x):
        return group.all_reduce(x, out=x)
    result: Tensor = collectives.SUMMED(x, group._number, group.world_size)
    return result


class Linear(LinearBase):
    """`samebits.linear`, with the arguments and the state of `torch.nn.Linear`.

    With `quant`, the name of a scheme, the weight is quantized when it is loaded, and is not
    trained. Its state is then `weight` in e4m3, and `weight_scale`.
    """

    _out_dtype: torch.dtype | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        shards: int = 1,
        quant: str | None = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, shards, quant, device, dtype)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, *, shards: int = 1, quant: str | None = None
    ) -> "Linear":
        """Makes a layer from a copy of `linear`'s parameters."""
        return cls._of(linear, linear.weight.device, shards=shards, quant=quant)

    def forward(self, x: Tensor | Quantized, *, _weight: Tensor | None = None) -> Tensor:
        if accumulator := accumulator_of(self):
            return self._exact(accumulator, x, _weight)
        weight, bias = self._operand(_weight), self._used(self.bias)
        return _matmul.linear(x, weight, bias, shards=self.shards, out_dtype=self._out_dtype)


class ColumnParallelLinear(LinearBase):
    """Gives this rank its slice of a `Linear`'s output features.

    Every rank passes all of x, or with `sequence_parallel` its own rows, which are gathered. A
    state dict may have the whole layer's tensors, or this rank's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: Group,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        shards: int = 1,
        quant: str | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        settings = bias, shards, quant, placement(device, group), dtype
        super().__init__(
            (out_features, in_features), *settings, part=group.rank, parts=group.world_size
        )
        self.group, self.sequence_parallel = group, sequence_parallel

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        group: Group,
        *,
        shards: int = 1,
        quant: str | None = None,
        sequence_parallel: bool = False,
    ) -> "ColumnParallelLinear":
        """Makes a layer on the group's device from a copy of this rank's part of `linear`."""
        options = {"shards": shards, "quant": quant, "sequence_parallel": sequence_parallel}
        return cls._of(linear, group.device, group, **options)

    def forward(self, x: Tensor | Quantized) -> Tensor:
        group = self.group
        if self.sequence_parallel:
            x = self._gathered(x) if isinstance(x, Quantized) else group.all_gather(x)
        elif isinstance(x, Tensor):
            x = replicated(x, group)
        return _matmul.linear(x, self._operand(), self._used(self.bias), shards=self.shards)

    def _gathered(self, x: Quantized) -> Quantized:
        if x.scheme != "static" and SHARING[x.scheme][0] != 1:
            raise RuntimeError(
                f"ColumnParallelLinear: x is {x.scheme!r}, whose scales depend on how the ranks "
                "divide the rows; gather it before it is quantized"
            )
        scale = x.scale if x.scheme == "static" else self.group.all_gather(x.scale)
        return Quantized(self.group.all_gather(x.data), scale, x.scheme, x.dtype)


class RowParallelLinear(LinearBase):
    """Takes this rank's slice of the input features, and gives what a `Linear` with these `shards`
    would: all of it, or with `sequence_parallel` this rank's rows.

    Every rank has the whole bias. A state dict may have the whole weight, or this rank's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: Group,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        shards: int,
        quant: str | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        settings = bias, shards, quant, placement(device, group), dtype
        super().__init__(
            (out_features, in_features), *settings, dim=1, part=group.rank, parts=group.world_size
        )
        self.group, self.sequence_parallel = group, sequence_parallel

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        group: Group,
        *,
        shards: int,
        quant: str | None = None,
        sequence_parallel: bool = False,
    ) -> "RowParallelLinear":
        """Makes a layer on the group's device from a copy of this rank's part of `linear`."""
        options = {"shards": shards, "quant": quant, "sequence_parallel": sequence_parallel}
        return cls._of(linear, group.device, group, **options)

    def forward(self, x: Tensor | Quantized, *, _weight: Tensor | None = None) -> Tensor:
        if accumulator := accumulator_of(self):
            return self._exact(accumulator, x, _weight)
        group: Group = self.group
        linear = group.linear_reduce_scatter if self.sequence_parallel else group.linear_all_reduce
        return linear(x, self._operand(_weight), self._used(self.bias), shards=self.shards)
