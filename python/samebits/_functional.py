"""The public functions. All take bf16, fp16 or fp32 tensors of any strides, on the CPU or a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd as _autograd  # registers the gradients
from . import _fakes
from . import _library as ops
from ._library import call

Dims = int | Sequence[int] | None

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def _autocast(x: Any) -> Any:
    """What autocast would hand to torch.matmul."""
    if x is None or x.dtype not in ops.FLOATS or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.matmul`, with each row's bits independent of the others.

    `shards` cuts K into equal slices that are summed alone, as that many ranks would sum them.
    `out_dtype` is what they are rounded to; by default the inputs' type. `out` must be of that
    type, and of the result's shape or else empty.
    """
    if out is None:
        if _is_any_autocast_enabled():
            a, b = _autocast(a), _autocast(b)
        result: Tensor = call(ops.MATMUL, a, b, shards, out_dtype)
        return result
    if out.dtype != (out_dtype or a.dtype):
        raise RuntimeError(
            f"matmul: out is {out.dtype} but the result is {out_dtype or a.dtype}; "
            "pass out_dtype to ask for another type"
        )
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise RuntimeError("matmul: out= has no gradient, but an argument requires one")
    if out.numel() == 0:
        out.resize_(_fakes.product_shape(a, b))
    call(ops.MATMUL_OUT, a, b, shards, out)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[..., K] @ weight[N, K].T + bias`. The bias is added before rounding; see `matmul`."""
    if _is_any_autocast_enabled():
        x, weight, bias = _autocast(x), _autocast(weight), _autocast(bias)
    result: Tensor = call(ops.LINEAR, x, weight, bias, shards, out_dtype)
    return result


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Normalizes the last dimension, rounds to x's type, and then multiplies by the weight."""
    result: Tensor = call(ops.RMS_NORM, x, weight, eps)
    return result


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, weight, eps), x + residual)`, in one kernel."""
    if x.dtype != residual.dtype and x.dtype in ops.FLOATS and residual.dtype in ops.FLOATS:
        x, residual = x.float(), residual.float()  # as `+` would promote them
    result: tuple[Tensor, Tensor] = call(ops.ADD_RMS_NORM, x, residual, weight, eps)
    return result


def _cast_first(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """PyTorch's `dtype=` casts the input. Widening is exact, so the kernel does that itself."""
    if dtype is None or (dtype == torch.float32 and x.dtype in ops.FLOATS):
        return x
    return x.to(dtype)


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`, computed in fp32 and rounded once."""
    result: Tensor = call(ops.SOFTMAX, _cast_first(x, dtype), dim, dtype)
    return result


def log_softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, computed in fp32 and rounded once."""
    result: Tensor = call(ops.LOG_SOFTMAX, _cast_first(x, dtype), dim, dtype)
    return result


def _reduced_dims(name: str, x: Tensor, dim: Dims) -> list[int]:
    """In ascending order. As in PyTorch, none means all, and a scalar has a dimension 0."""
    given = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    rank = max(x.dim(), 1)
    dims = [d for d in range(rank) if not given or d in given or d - rank in given]
    if given and len(dims) != len(given):
        raise RuntimeError(
            f"{name}: dim={dim} is out of range or repeated for x of shape {list(x.shape)}"
        )
    return dims[: x.dim()]


def reduce(name: str, x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dims = _reduced_dims(name, x, dim)
    rows = _cast_first(x, dtype)
    if dims != [x.dim() - 1]:
        kept = [d for d in range(x.dim()) if d not in dims]
        width = math.prod([x.shape[d] for d in dims])
        rows = rows.permute(kept + dims).reshape([x.shape[d] for d in kept] + [width])
    result: Tensor = call(ops.MEAN if name == "mean" else ops.SUM, rows, dtype)
    if keepdim:
        return result.view([1 if d in dims else size for d, size in enumerate(x.shape)])
    return result


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.sum`, by the tree in fp32. Several dimensions are flattened row-major."""
    return reduce("sum", x, dim, keepdim, None)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.mean`: the fp32 sum divided by the count, and rounded once."""
    return reduce("mean", x, dim, keepdim, None)
