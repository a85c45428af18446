"""What a model's layers share while `samebits.Gradients` sums their gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..distributed._group import Group
from ..distributed._integers import whole_sum
from ..ops._exact_sums import Sums, with_receiver
from ._sequences import Sequences

ATTRIBUTE = "_samebits_accumulator"


class Accumulator:
    def __init__(self, parameters: Iterable[Tensor], unit_exponent: int) -> None:
        self.unit_exponent = unit_exponent
        #: None for a parameter that no layer has used yet.
        self.sums: dict[Tensor, Sums | None] = dict.fromkeys(parameters)
        #: Those of the model's latest call.
        self.latest: Sequences | None = None

    def __reduce__(self) -> Any:
        """A copy of the model has ordinary gradients."""
        return tuple, ()

    def clear(self, closes: bool = False) -> None:
        for sums in filter(None, self.sums.values()):
            sums.clear()
            sums.is_closed |= closes

    @property
    def sequences(self) -> Sequences:
        if self.latest is None:
            raise RuntimeError("Gradients: a layer was called alone; call the whole model")
        return self.latest

    def sums_of(
        self,
        parameter: Tensor | None,
        shape: Iterable[int] | None = None,
        collect: Callable[[Tensor], Tensor] | None = None,
    ) -> Sums | None:
        """None if it is not trained. The other arguments are those of `Sums`."""
        if parameter is None or not parameter.requires_grad:
            return None
        if parameter not in self.sums:
            raise RuntimeError(
                "Gradients: the model has gained a parameter since; add adapters and replace "
                "weights first, and do not shard it with FSDP2"
            )
        if self.sums[parameter] is None:
            shape = parameter.shape if shape is None else shape
            self.sums[parameter] = Sums(tuple(shape), self.unit_exponent, collect)
        return self.sums[parameter]

    def stand_in(
        self,
        parameter: Tensor,
        use: Callable[[Tensor], Tensor],
        *,
        pick: Callable[[Tensor], Tensor] | None = None,
        group: Group | None = None,
    ) -> Tensor:
        """`use(parameter)`, which only casts, with its sums for a receiver. The ranks of a `group`
        each have the whole parameter and some of its terms. They may each `pick` other values."""
        values = parameter.detach() if pick is None else pick(parameter.detach())
        collect = None
        if pick is not None or group is not None:
            collect = functools.partial(put_back, parameter.shape, pick, group)
        return with_receiver(use(values), self.sums_of(parameter, values.shape, collect))


def put_back(
    shape: torch.Size, pick: Callable[[Tensor], Tensor] | None, group: Group | None, sums: Tensor
) -> Tensor:
    """Sums for the values that each rank has picked from a tensor, as those of the tensor."""
    if pick is not None:
        places = pick(torch.arange(shape.numel(), device=sums.device).view(shape)).flatten()
        sums = sums.new_zeros(shape.numel()).index_add_(0, places, sums.flatten()).view(shape)
    return whole_sum(group, sums)


def accumulator_of(module: torch.nn.Module) -> Accumulator | None:
    """If this call of the module is to add to one."""
    return (torch.is_grad_enabled() and getattr(module, ATTRIBUTE, None)) or None
