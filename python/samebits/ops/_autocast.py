"""Follows `torch.autocast`, as PyTorch's own products do."""

from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_any_autocast_enabled
from ._library import FLOATS


def _autocast(x: Any) -> Any:
    """What autocast would hand to torch.matmul."""
    if x.dtype not in FLOATS or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def autocast(*operands: Any) -> Any:
    if not is_any_autocast_enabled():
        return operands
    return [_autocast(x) if isinstance(x, Tensor) else x for x in operands]
