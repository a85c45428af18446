"""A checksum of the weights that every rank has, so that ranks notice when theirs differ."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._torch_compat import version_of
from ...nn._linear_base import LinearBase
from ...nn._state import is_dtensor
from ._override import Override


def _shared_weights(model: Any) -> Iterator[Any]:
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not (weight.is_meta or (isinstance(module, LinearBase) and module._is_part(weight))):
                yield weight


def _row_sums(weight: Any) -> Tensor:
    """They wrap around, since a wider sum would first copy the weight."""
    own: Tensor = weight.to_local() if is_dtensor(weight) else weight
    words: Tensor = torch.atleast_2d(own).contiguous().view(torch.uint8)
    words = words.view(torch.int16) if own.element_size() > 1 else words
    return words.sum(-1, dtype=words.dtype).flatten()


class _Steps:
    """Counts the steps of all optimizers, since fused ones change a weight and not its version."""

    count = 0

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling():  # it would compile the step again for each count
            self.count += 1


_STEPS = _Steps()
register_optimizer_step_post_hook(_STEPS)


def _itself(model: Any) -> Any:
    return model


class SharedWeights:
    def __init__(self, model: Any) -> None:
        self._model = Override(model, _itself)
        self._versions: list[object] | None = None
        self._checksum = torch.empty(0)

    def checksum(self, base: Any, device: torch.device) -> Tensor:
        """It is computed again after any change. A change through `.data` leaves no trace, so it is
        also computed for each call that records gradients, and for the next."""
        model = self._model()
        weights = list(dict.fromkeys(_shared_weights(base if model is None else model)))
        versions = [_STEPS.count, *((id(weight), version_of(weight)) for weight in weights)]
        if versions != self._versions or torch.is_grad_enabled():
            with torch.no_grad():
                sums = torch.cat([_row_sums(weight).to(device) for weight in weights])
            self._checksum = (sums * torch.arange(1, len(sums) + 1, device=device)).sum()[None]
        self._versions = None if torch.is_grad_enabled() else versions
        return self._checksum
