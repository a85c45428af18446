"""The public functions. All take bf16, fp16 or fp32 tensors of any strides, on the CPU or a GPU."""

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from . import _autograd as _autograd  # registers the gradients
from . import _fakes
from . import _library as ops
from ._library import call
from ._quantized import NUMBERS, SCHEMES, Quantized

Dims = int | Sequence[int] | None
Quant = Tensor | str

_COMPUTED = tuple(scheme for scheme in SCHEMES if scheme != "static")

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
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[..., K] @ weight[N, K].T + bias`. The bias is added before rounding; see `matmul`.

    Quantized operands are both "mxfp8", or neither. A plain x beside a quantized weight is first
    quantized, as "mxfp8" or else "group".
    """
    if _is_any_autocast_enabled():
        x, weight, bias = autocast(x, weight, bias)
    if isinstance(weight, Quantized):
        settings = bias, shards, out_dtype or x.dtype
        result: Tensor = call(ops.LINEAR_QUANTIZED, *unpacked(x), *unpacked(weight), *settings)
    elif isinstance(x, Quantized):
        raise RuntimeError("linear: x is quantized and weight is not; quantize it, or dequantize x")
    else:
        result = call(ops.LINEAR, x, weight, bias, shards, out_dtype)
    return result


def autocast(*operands: Any) -> Any:
    if not _is_any_autocast_enabled():
        return operands
    return [_autocast(x) if isinstance(x, Tensor) else x for x in operands]


def unpacked(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None, int]:
    """As an operator takes it: the data, the scale and the scheme's number."""
    return (x.data, x.scale, NUMBERS[x.scheme]) if isinstance(x, Quantized) else (x, None, 0)


def scheme_of(name: str, quant: Quant) -> tuple[str, Tensor | None]:
    """The scheme that `quant=` asks for, and the scale if it gives one."""
    if isinstance(quant, Tensor):
        return "static", quant
    if quant not in _COMPUTED:
        raise RuntimeError(
            f"{name}: quant={quant!r}; expected an fp32 tensor as the scale, or one of {_COMPUTED}"
        )
    return quant, None


def _quantized(name: str, op: Any, quant: Quant, x: Tensor, *arguments: object) -> Any:
    """Calls an operator whose first result is quantized, and returns a list of its results."""
    scheme, given = scheme_of(name, quant)
    data, scale, *others = call(op, x, *arguments, NUMBERS[scheme], given)
    return [Quantized(data, scale if given is None else given, scheme, x.dtype), *others]


def quantize(x: Tensor, quant: Quant) -> Quantized:
    """x in e4m3. `quant` is a static scale, one fp32 value on x's device, or the scheme by which
    to compute the scales: "tensor", "token", "group", "block" or "mxfp8"; see `Quantized`.

    A function that takes `quant=` returns this of its plain result, without writing that.
    """
    result: Quantized = _quantized("quantize", ops.QUANTIZE, quant, x)[0]
    return result


@overload
def relu2(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def relu2(x: Tensor, *, quant: Quant) -> Quantized: ...
def relu2(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`relu(x) ** 2`."""
    if quant is None:
        return call(ops.RELU2, x)
    return _quantized("relu2", ops.RELU2_QUANTIZED, quant, x)[0]


@overload
def silu_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def silu_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def silu_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`silu(gate) * up`, where the last dimension of x is [gate | up]."""
    if quant is None:
        return call(ops.SILU_MUL, x)
    return _quantized("silu_mul", ops.SILU_MUL_QUANTIZED, quant, x)[0]


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, quant: None = None
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, quant: Quant
) -> Quantized: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, quant: Quant | None = None
) -> Any:
    """Normalizes the last dimension, rounds to x's type, and then multiplies by the weight."""
    if quant is None:
        return call(ops.RMS_NORM, x, weight, eps)
    return _quantized("rms_norm", ops.RMS_NORM_QUANTIZED, quant, x, weight, eps)[0]


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, quant: Quant
) -> tuple[Quantized, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    quant: Quant | None = None,
) -> Any:
    """`(rms_norm(x + residual, weight, eps, quant=quant), x + residual)`, in one kernel."""
    if x.dtype != residual.dtype and x.dtype in ops.FLOATS and residual.dtype in ops.FLOATS:
        x, residual = x.float(), residual.float()  # as `+` would promote them
    if quant is None:
        return call(ops.ADD_RMS_NORM, x, residual, weight, eps)
    return tuple(
        _quantized("add_rms_norm", ops.ADD_RMS_NORM_QUANTIZED, quant, x, residual, weight, eps)
    )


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
