"""Checks of a collective's arguments. They come before anything is sent, so that a rank that fails
one stays in step."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..ops._library import FLOATS


class Member(Protocol):
    """What an operation reads of a `Group`."""

    world_size: int
    device: torch.device
    _number: int


def check_tensor(
    group: Member,
    op: str,
    name: str,
    x: Tensor,
    *,
    least_dimensions: int = 0,
    shape: Sequence[int] | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} is a {type(x).__name__}; expected a tensor")
    if x.device != group.device:
        raise RuntimeError(f"{op}: {name} is on {x.device}, but the group is on {group.device}")
    if x.dtype not in dtypes:
        raise RuntimeError(f"{op}: {name} is {x.dtype}; expected {' or '.join(map(str, dtypes))}")
    if x.dim() < least_dimensions or (shape is not None and list(x.shape) != list(shape)):
        expected = f"{least_dimensions} or more dimensions" if shape is None else list(shape)
        raise RuntimeError(f"{op}: {name} has shape {list(x.shape)}; expected {expected}")


def checked_widens(op: str, x: Tensor, accumulate: torch.dtype | None) -> bool:
    """Whether the tree is in a wider type than x."""
    if accumulate not in (None, x.dtype, torch.float32):
        raise RuntimeError(f"{op}: accumulate={accumulate}; expected torch.float32, or x's type")
    return accumulate == torch.float32 and x.dtype != torch.float32
