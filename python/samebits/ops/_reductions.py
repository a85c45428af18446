"""Softmaxes, sums and means."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import FLOATS, call
from ._registration import Gradients, gradient_operator, operator

Dims = int | Sequence[int] | None


def _cast_first(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """PyTorch's `dtype=` casts the input. Widening is exact, so the kernel does that itself."""
    if dtype is None or (dtype == torch.float32 and x.dtype in FLOATS):
        return x
    return x.to(dtype)


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`, computed in fp32 and rounded once."""
    result: Tensor = call(SOFTMAX, _cast_first(x, dtype), dim, dtype)
    return result


def log_softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, computed in fp32 and rounded once."""
    result: Tensor = call(LOG_SOFTMAX, _cast_first(x, dtype), dim, dtype)
    return result


def _fake_softmax(x: Tensor, dim: int, out_dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


def _keep_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dtype, ctx.dim = inputs[0].dtype, inputs[1]


def _define_softmax(name: str, formula: Callable[[Tensor, Tensor, int], Tensor]) -> Any:
    of_x = gradient_operator(
        f"{name}_gradient",
        lambda _, *arguments: _fake_softmax(*arguments),
        lambda gradient, y, dim, _: [formula(gradient, y, dim)],
        2,
    )

    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return call(of_x, gradient, *ctx.saved_tensors, ctx.dim, ctx.dtype), None, None

    return operator(name, _fake_softmax, backward, _keep_output)


SOFTMAX = _define_softmax("softmax", lambda g, y, dim: y * (g - (g * y).sum(dim, True)))
LOG_SOFTMAX = _define_softmax("log_softmax", lambda g, y, dim: g - y.exp() * g.sum(dim, True))


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.sum`, by the tree in fp32. Several dimensions are flattened row-major."""
    return reduce("sum", x, dim, keepdim, None)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.mean`: the fp32 sum divided by the count, and rounded once."""
    return reduce("mean", x, dim, keepdim, None)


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
    result: Tensor = call(MEAN if name == "mean" else SUM, rows, dtype)
    if keepdim:
        return result.view([1 if d in dims else size for d, size in enumerate(x.shape)])
    return result


def sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undoes broadcasting, by the tree."""
    sizes = (1,) * (gradient.dim() - like.dim()) + tuple(like.shape)
    if dims := [d for d, size in enumerate(sizes) if size != gradient.shape[d]]:
        gradient = reduce("sum", gradient, dims, False, torch.float32)
    return gradient.reshape(like.shape).to(like.dtype)


def _fake_reduce(x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=out_dtype)


def _keep_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype, ctx.shape = inputs[0].dtype, inputs[0].shape


def _backward_sum(ctx: Any, gradient: Tensor) -> Gradients:
    gradient = gradient.to(ctx.dtype)
    return gradient[..., None].expand(ctx.shape) if ctx.shape else gradient, None


def _backward_mean(ctx: Any, gradient: Tensor) -> Gradients:
    # By a tensor: on a GPU, PyTorch would multiply by a number's reciprocal.
    count = gradient.new_full((), ctx.shape[-1] if ctx.shape else 1, dtype=torch.float32)
    return _backward_sum(ctx, gradient.float() / count)


SUM = operator("sum", _fake_reduce, _backward_sum, _keep_shape)
MEAN = operator("mean", _fake_reduce, _backward_mean, _keep_shape)
