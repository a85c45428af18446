"""A checksum of the weights that every rank has, so that ranks notice when theirs differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_compat import version_of
from ...nn._linear_base import LinearBase
from ...nn._state import is_dtensor


def _shared_weights(roots: Sequence[Any]) -> Iterator[Any]:
    for module in (m for root in roots for m in root.modules()):
        for weight in module.parameters(recurse=False):
            if not (weight.is_meta or (isinstance(module, LinearBase) and module._is_part(weight))):
                yield weight


def _row_sums(weight: Any) -> Tensor:
    """They wrap around, since a wider sum would first copy the weight."""
    own: Tensor = weight.to_local() if is_dtensor(weight) else weight
    words: Tensor = torch.atleast_2d(own).contiguous().view(torch.uint8)
    words = words.view(torch.int16) if own.element_size() > 1 else words
    return words.sum(-1, dtype=words.dtype).flatten()


class SharedWeights:
    def __init__(self, heads: list[Any]) -> None:
        self._heads = heads
        self._versions: list[tuple[int, int]] | None = None
        self._checksum = torch.empty(0)

    def checksum(self, base: Any, device: torch.device) -> Tensor:
        """It is computed again after any change, and after each call that records gradients,
        since some optimizers change a weight and leave its version."""
        weights = list(dict.fromkeys(_shared_weights([base, *self._heads])))
        versions = [(id(weight), version_of(weight)) for weight in weights]
        if versions != self._versions:
            with torch.no_grad():
                sums = torch.cat([_row_sums(weight).to(device) for weight in weights])
            self._checksum = (sums * torch.arange(1, len(sums) + 1, device=device)).sum()[None]
        self._versions = None if torch.is_grad_enabled() else versions
        return self._checksum
