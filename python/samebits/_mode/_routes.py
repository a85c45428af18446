"""PyTorch's functions that choose their kernels by their operands' sizes, held to one route under
`mode()`. Each is a replacement, as in `_overrides`."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import decompose, without_cudnn_and_onednn
from ..ops._grouped import WEIGHT_GRADIENT, grouped_linear
from ..ops._library import FLOATS, call
from ..ops._matmul import MATMUL

_backends_lock = threading.RLock()


def tensordot(a: Tensor, b: Tensor, of_a: Sequence[int], of_b: Sequence[int]) -> Any:
    """For one result PyTorch rounds each product and then sums, so this asks for it twice."""

    def has_one_row(x: Tensor, dims: Sequence[int]) -> bool:
        kept = [n for dim, n in enumerate(x.shape) if dim not in dims and dim - x.dim() not in dims]
        return len(kept) + len(dims) == x.dim() and math.prod(kept) == 1

    if a.dtype not in FLOATS or not (has_one_row(a, of_a) and has_one_row(b, of_b)):
        return NotImplemented
    shifted = [dim % a.dim() + 1 for dim in of_a]
    twice = decompose(torch.ops.aten.tensordot.default, a.expand(2, *a.shape), b, shifted, of_b)
    return twice[0].clone()


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    """Two vectors, as a batch of them would be."""
    if x.dtype not in FLOATS or x.dim() != 1 or (x.shape, x.dtype) != (y.shape, y.dtype):
        return NotImplemented
    return (x * y).sum(dim)


def multi_dot(factors: Sequence[Tensor]) -> Any:
    """From the left, where PyTorch takes the order with the fewest operations."""
    ranks = [x.dim() for x in factors]
    if len(ranks) < 3 or factors[0].dtype not in FLOATS:
        return NotImplemented
    if not ({*ranks[1:-1]} == {2} and {ranks[0], ranks[-1]} <= {1, 2}):
        return NotImplemented
    return functools.reduce(torch.matmul, factors)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`offs` has the groups' ends. They divide K if both operands are matrices, and otherwise the
    other dimension of the one that is."""
    ranks = a.dim(), b.dim()
    if not {*ranks} <= {2, 3} or (offs is None) != (ranks == (3, 3)) or bias is not None:
        return NotImplemented
    if a.dtype not in FLOATS or b.dtype != a.dtype or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return call(MATMUL, a, b, 1, None) if len(a) == len(b) else NotImplemented
    offsets = F.pad(offs, (1, 0))
    if ranks == (2, 2):
        return call(WEIGHT_GRADIENT, a.mT, b, offsets)
    with torch.autocast(a.device.type, enabled=False):
        if ranks == (2, 3):
            return grouped_linear(a, b.mT, offsets)
        return grouped_linear(b.mT, a, offsets).mT.contiguous()


def recurrent(op: Any, x: Tensor, *arguments: Any) -> Any:
    """cuDNN and oneDNN would run all of it, products included, in their own kernels."""
    if x.dtype not in FLOATS:
        return NotImplemented
    with _backends_lock, without_cudnn_and_onednn():
        return decompose(op, x, *arguments)
