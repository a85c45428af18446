"""Projections of one input, computed as one product. An output feature's bits do not depend on
the other features, so they are those of the separate products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._matmul import linear


class Joined:
    """Gives layers from the meta device their memory, as consecutive rows of one weight and one
    bias. Each keeps its own parameters, which are views, so weights load by their usual names.
    The product has no gradient, and runs none of the layers' hooks."""

    def __init__(self, layers: Sequence[Any], device: torch.device) -> None:
        self._weight = self._allocate(layers, "weight", device)
        self._bias = None if layers[0].bias is None else self._allocate(layers, "bias", device)

    def _allocate(self, layers: Sequence[Any], name: str, device: torch.device) -> Tensor:
        like: Tensor = getattr(layers[0], name)
        sizes = [len(getattr(layer, name)) for layer in layers]
        whole = torch.empty(sum(sizes), *like.shape[1:], dtype=like.dtype, device=device)
        for layer, rows in zip(layers, whole.split(sizes), strict=True):
            setattr(layer, name, torch.nn.Parameter(rows, requires_grad=False))
        return whole

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)
