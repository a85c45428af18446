"""A checksum of the weights that every rank has, so that ranks notice when theirs differ."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._torch_compat import version_of
from ...nn._divisible import is_part
from ...nn._state import checksum
from ._override import Override


def _shared_weights(model: Any, base: Any) -> Iterator[Any]:
    """`model` is None once only its `base` is alive."""
    for module in (base if model is None else model).modules():
        for weight in module.parameters(recurse=False):
            if not (weight.is_meta or is_part(module, weight)):
                yield weight


class _Steps:
    """Counts the steps of all optimizers, since fused ones change a weight and not its version."""

    count = 0

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling():  # it would compile the step again for each count
            self.count += 1


@functools.cache
def _steps() -> _Steps:
    """The hook is on every optimizer, so only a process that runs a divided model gets it."""
    steps = _Steps()
    register_optimizer_step_post_hook(steps)
    return steps


class SharedWeights:
    def __init__(self, model: Any) -> None:
        self._weights = Override(model, _shared_weights)
        self._versions: list[object] | None = None
        self._checksum = torch.empty(0)

    def checksum(self, base: Any, device: torch.device) -> Tensor:
        """It is computed again after any change. A change through `.data` leaves no trace, so it is
        also computed for each call that records gradients, and for the next."""
        weights = list(dict.fromkeys(self._weights(base)))
        versions = [_steps().count, *((id(weight), version_of(weight)) for weight in weights)]
        if versions != self._versions or torch.is_grad_enabled():
            self._checksum = checksum(weights, device)
        self._versions = None if torch.is_grad_enabled() else versions
        return self._checksum
