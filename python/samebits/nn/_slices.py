"""Parameters cut into a flat slice for each replica, so that replicas share an optimizer's work."""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..distributed._group import Group
from ..distributed._integers import joined


class Slice:
    """`own` is this replica's run of the `whole` parameter's values, in the same memory."""

    def __init__(self, whole: Tensor, replicas: Group | None) -> None:
        rank, count = (0, 1) if replicas is None else (replicas.rank, replicas.world_size)
        self.whole, self.replicas, self._size = whole, replicas, -(-whole.numel() // count)
        self._run = slice(rank * self._size, (rank + 1) * self._size)
        whole.data = whole.data.contiguous()
        self.own = torch.nn.Parameter(self.cut(whole.detach()), whole.requires_grad)

    @property
    def is_attached(self) -> bool:
        """Moving or casting a model gives its parameters other memory."""
        return self.own.is_set_to(self.cut(self.whole.detach()))

    def cut(self, x: Tensor) -> Tensor:
        """This replica's run of a tensor that is like the parameter."""
        return x.reshape(-1)[self._run]

    def join(self, own: Tensor) -> Tensor:
        """The inverse. Every replica calls it."""
        return joined(self.replicas, F.pad(own, (0, self._size - len(own))), self.whole.shape)


class Slices:
    """While it lives, the step of any optimizer sends the slices that it has changed to the other
    replicas."""

    def __init__(self, parameters: Iterable[Tensor], replicas: Group | None) -> None:
        made = [Slice(parameter, replicas) for parameter in parameters]
        self.by_tensor = {key: each for each in made for key in (each.whole, each.own)}
        with _registering:
            _watch_optimizers()
            _living.add(self)

    def close(self) -> None:
        with _registering:
            _living.discard(self)


_living: weakref.WeakSet[Slices] = weakref.WeakSet()
_registering = threading.Lock()


def slices_of(parameters: Iterable[Tensor]) -> list[Slice | None]:
    """Of whole parameters, or of their slices."""
    with _registering:
        tables = [slices.by_tensor for slices in _living]
    return [next((table[p] for table in tables if p in table), None) for p in parameters]


@torch.no_grad()
def _after_step(optimizer: Any, *_: object) -> None:
    if torch.compiler.is_compiling() and not _living:
        return
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter, found in zip(stepped, slices_of(stepped), strict=True):
        if found is None or found.own.grad is None:
            continue
        if parameter is found.whole:
            raise RuntimeError(
                "step: with sliced=True, the model's parameters have no gradients; give the "
                "optimizer gradients.parameters()"
            )
        found.whole.copy_(found.join(found.own))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
