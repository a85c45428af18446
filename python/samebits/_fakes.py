"""Each operator's result without its values, for torch.compile and the meta device.

They check what a shape depends on. The kernels check the rest when they run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _library as ops
from ._quantized import SCHEMES, scale_dtype, scale_shape


def require_one_device(op: Any, arguments: Sequence[Any]) -> None:
    """One tensor on the meta device is enough to bring a call to a fake kernel, whose result beside
    the others would be memory that nothing has written."""
    named = zip(op._schema.arguments, arguments, strict=False)
    tensors = [(argument.name, x) for argument, x in named if isinstance(x, Tensor)]
    for name, x in tensors[1:]:
        first, device = tensors[0][0], tensors[0][1].device
        if x.device != device:
            raise RuntimeError(
                f"{op._opname}: {name} is on {x.device}, but {first} is on {device}"
                + "; a meta tensor has no values, so load it first"
                * ("meta" in (x.device.type, device.type))
            )


def on_one_device(op: Any, fake: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        require_one_device(op, arguments)
        return fake(*arguments)

    return checked


def product_shape(a: Tensor, b: Tensor) -> Sequence[int]:
    def problem() -> str:
        return (
            f"matmul: a has shape {list(a.shape)} and b has shape {list(b.shape)}; "
            "expected [..., M, K] and [..., K, N]"
        )

    torch._check(a.dim() > 0 and b.dim() > 0, problem)
    torch._check(a.shape[-1] == b.shape[-2 if b.dim() > 1 else -1], problem)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def _matmul(a: Tensor, b: Tensor, shards: int, out_dtype: torch.dtype | None) -> Tensor:
    return a.new_empty(product_shape(a, b), dtype=out_dtype)


def _matmul_out(a: Tensor, b: Tensor, shards: int, out: Tensor) -> None:
    product_shape(a, b)


def _addmm(
    addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, out_dtype: torch.dtype | None
) -> Tensor:
    return a.new_empty(product_shape(a, b), dtype=out_dtype)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, out_dtype: torch.dtype | None
) -> Tensor:
    def problem() -> str:
        return (
            f"linear: x has shape {list(x.shape)} and weight has shape {list(weight.shape)}; "
            "expected [..., K] and [N, K]"
        )

    torch._check(x.dim() > 0 and weight.dim() == 2, problem)
    torch._check(x.shape[-1] == weight.shape[1], problem)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _silu_mul(x: Tensor) -> Tensor:
    torch._check(
        x.dim() > 0 and x.shape[-1] % 2 == 0,
        lambda: f"silu_mul: x has shape {list(x.shape)}; expected [..., 2 * N]",
    )
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _softmax(x: Tensor, dim: int, out_dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


def _reduce(x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=out_dtype)


def _attention(q: Tensor, *others: Any) -> Tensor:
    tokens_first = others[-1]
    return q.new_empty((q.transpose(1, 2) if tokens_first else q).shape)


def _rope(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _like(q), _like(k)


def quantized_like(y: Tensor, number: int) -> tuple[Tensor, Tensor]:
    """The data and the scale, for a scheme's number."""
    torch._check(y.dim() > 0, lambda: "quantize: x is a scalar; it needs at least one dimension")
    scheme = SCHEMES[number]
    shape = [0] if scheme == "static" else scale_shape(y.shape, scheme)
    data = y.new_empty(y.shape, dtype=torch.float8_e4m3fn)
    return data, y.new_empty(shape, dtype=scale_dtype(scheme))


def _quantized(plain: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """The operator whose first result is that of `plain`, as its data and its scale."""

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        results = plain(*arguments[:-2])
        y, *others = results if isinstance(results, tuple) else (results,)
        return *quantized_like(y, arguments[-2]), *others

    return fake


def _dequantize(data: Tensor, scale: Tensor, scheme: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


def _linear_quantized(
    x: Tensor, x_scale: Tensor | None, x_scheme: int, weight: Tensor, *others: Any
) -> Tensor:
    return _linear(x, weight, *others[2:])


for _op, _fake in (
    (ops.MATMUL, _matmul),
    (ops.MATMUL_OUT, _matmul_out),
    (ops.ADDMM, _addmm),
    (ops.LINEAR, _linear),
    (ops.RELU2, _like),
    (ops.SILU_MUL, _silu_mul),
    (ops.SILU_MUL_APART, _like),
    (ops.ADD, _like),
    (ops.ATTENTION, _attention),
    (ops.ROPE, _rope),
    (ops.RMS_NORM, _like),
    (ops.ADD_RMS_NORM, _add_rms_norm),
    (ops.SOFTMAX, _softmax),
    (ops.LOG_SOFTMAX, _softmax),
    (ops.SUM, _reduce),
    (ops.MEAN, _reduce),
    (ops.QUANTIZE, _quantized(_like)),
    (ops.RELU2_QUANTIZED, _quantized(_like)),
    (ops.SILU_MUL_QUANTIZED, _quantized(_silu_mul)),
    (ops.RMS_NORM_QUANTIZED, _quantized(_like)),
    (ops.ADD_RMS_NORM_QUANTIZED, _quantized(_add_rms_norm)),
    (ops.DEQUANTIZE, _dequantize),
    (ops.LINEAR_QUANTIZED, _linear_quantized),
):
    torch.library.register_fake(_op, on_one_device(_op, _fake))
