"""Parameters cut into a flat slice for each replica, so that replicas share an optimizer's work."""

import functools
import threading
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..distributed._group import Group
from ..distributed._integers import joined

_ATTRIBUTE = "_samebits_slice"


class Slice:
    """`own` is this replica's run of the `whole` parameter's values, in the same memory. For as
    long as that lives, any optimizer that steps it then sends it to the other replicas."""

    def __init__(self, whole: Tensor, replicas: Group | None) -> None:
        rank, count = (0, 1) if replicas is None else (replicas.rank, replicas.world_size)
        self.whole, self.replicas, self._size = whole, replicas, -(-whole.numel() // count)
        self._run = slice(rank * self._size, (rank + 1) * self._size)
        whole.data = whole.data.contiguous()
        self.own = torch.nn.Parameter(self.cut(whole.detach()), whole.requires_grad)
        setattr(self.own, _ATTRIBUTE, self)
        with _registering:
            _watch_optimizers()
            _living.add(self)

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


_living: weakref.WeakSet[Slice] = weakref.WeakSet()
_registering = threading.Lock()


def slices_of(parameters: Collection[Tensor]) -> list[Slice | None]:
    """Of tensors that are slices, or that are parameters whose slice has the gradient."""
    found = {p: getattr(p, _ATTRIBUTE, None) for p in parameters}
    with _registering:
        # The others may be another thread's, and PyTorch cannot read a `.grad` while it is set.
        own = [each for each in _living if each.whole in found]
    found |= {each.whole: each for each in own if each.own.grad is not None}
    return [found[p] for p in parameters]


@torch.no_grad()
def _after_step(optimizer: Any, *_: object) -> None:
    if not _living:
        return
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter, found in zip(stepped, slices_of(stepped), strict=True):
        if found is None or found.own.grad is None:
            continue
        if parameter is found.own:
            found.whole.copy_(found.join(found.own))
        elif parameter.grad is None:
            raise RuntimeError(
                "step: with sliced=True, the model's parameters have no gradients; give the "
                "optimizer gradients.parameters()"
            )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
