"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import check_shape, is_any_autocast_enabled
from ._autocast import autocast
from ._library import FLOATS, call, call_into
from ._quantized import DEQUANTIZE, Quantized, unpacked
from ._reductions import sum_to
from ._registration import Gradients, keep_tensors, operator


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A batch-invariant `torch.matmul`: each row's bits are independent of the other rows.

    `shards` cuts K into that many equal slices and sums each separately, which gives the bits of a
    tensor-parallel run. `out_dtype` is the result's type, and by default the inputs'. `out` must
    have that type, and must have the result's shape or be empty.
    """
    if out is None:
        if is_any_autocast_enabled():
            a, b = autocast(a, b)
        result: Tensor = call(MATMUL, a, b, shards, out_dtype)
        return result
    if out.dtype != (out_dtype or a.dtype):
        raise RuntimeError(
            f"matmul: out is {out.dtype} but the result is {out_dtype or a.dtype}; "
            "pass out_dtype to ask for another type"
        )
    if out.numel() == 0 and not out.requires_grad:
        out.resize_(product_shape(a, b))
    return call_into("matmul", MATMUL_OUT, (a, b, shards), out)


def product_shape(a: Tensor, b: Tensor) -> Sequence[int]:
    def problem() -> str:
        return (
            f"matmul: a has shape {list(a.shape)} and b has shape {list(b.shape)}; "
            "expected [..., M, K] and [..., K, N]"
        )

    check_shape(a.dim() > 0 and b.dim() > 0, problem)
    check_shape(a.shape[-1] == b.shape[-2 if b.dim() > 1 else -1], problem)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def _fake_matmul(a: Tensor, b: Tensor, shards: int, out_dtype: torch.dtype | None) -> Tensor:
    return a.new_empty(product_shape(a, b), dtype=out_dtype)


def _fake_matmul_out(a: Tensor, b: Tensor, shards: int, out: Tensor) -> None:
    product_shape(a, b)


def _fake_addmm(
    addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, out_dtype: torch.dtype | None
) -> Tensor:
    return a.new_empty(product_shape(a, b), dtype=out_dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = call(MATMUL, a, b, 1, None)
    return result


def as_rows(x: Tensor) -> Tensor:
    """[..., N] as a matrix, even if it is empty."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product_gradients(
    gradient: Tensor, a: Tensor, b: Tensor, needed: tuple[bool, ...]
) -> Gradients:
    gradient = gradient.to(a.dtype)
    left, right = a, b
    if b.dim() == 1:
        right, gradient = b[:, None], gradient[..., None]
    if a.dim() == 1:
        left, gradient = a[None], gradient[..., None, :]
    of_a = of_b = None
    if needed[0]:
        of_a = sum_to(_product(gradient, right.mT), left).reshape(a.shape)
    if needed[1]:
        if right.dim() == 2:  # one product over all rows, instead of one for each item
            left, gradient = as_rows(left), as_rows(gradient)
        of_b = sum_to(_product(left.mT, gradient), right).reshape(b.shape)
    return of_a, of_b


def _backward_matmul(ctx: Any, gradient: Tensor) -> Gradients:
    a, b = ctx.saved_tensors
    return *_product_gradients(gradient, a, b, ctx.needs_input_grad), None, None


def _backward_addmm(ctx: Any, gradient: Tensor) -> Gradients:
    addend, a, b = ctx.saved_tensors
    beta, alpha, _ = ctx.settings
    of_addend = sum_to(gradient * beta, addend) if ctx.needs_input_grad[0] else None
    of_product = _product_gradients(gradient * alpha, a, b, ctx.needs_input_grad[1:])
    return of_addend, *of_product, None, None, None


MATMUL = operator("matmul", _fake_matmul, _backward_matmul, keep_tensors(2))
MATMUL_OUT = operator("matmul_out", _fake_matmul_out)
ADDMM = operator("addmm", _fake_addmm, _backward_addmm, keep_tensors(3))


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[..., K] @ weight[N, K].T + bias`, batch-invariant. The bias is added before rounding.

    `shards` cuts K into that many equal slices and sums each separately, which gives the bits of a
    tensor-parallel run. `out_dtype` is the result's type, and by default x's.

    The weight may be `Quantized`. If x is not, it is quantized first: as "mxfp8" if the weight is,
    and otherwise as "group". If either operand is "mxfp8", both must be.
    """
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x, weight, bias)
    if isinstance(weight, Quantized):
        settings = bias, shards, out_dtype or x.dtype
        result: Tensor = call(LINEAR_QUANTIZED, *unpacked(x), *unpacked(weight), *settings)
    elif isinstance(x, Quantized):
        raise RuntimeError("linear: x is quantized and weight is not; quantize it, or dequantize x")
    else:
        result = call(LINEAR, x, weight, bias, shards, out_dtype)
    return result


def _fake_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, out_dtype: torch.dtype | None
) -> Tensor:
    def problem() -> str:
        return (
            f"linear: x has shape {list(x.shape)} and weight has shape {list(weight.shape)}; "
            "expected [..., K] and [N, K]"
        )

    check_shape(x.dim() > 0 and weight.dim() == 2, problem)
    check_shape(x.shape[-1] == weight.shape[1], problem)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)


def _fake_linear_quantized(
    x: Tensor, x_scale: Tensor | None, x_scheme: int, weight: Tensor, *others: Any
) -> Tensor:
    return _fake_linear(x, weight, *others[2:])


def linear_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool]
) -> Gradients:
    of_bias = sum_to(gradient, bias) if bias is not None and needed[2] else None
    gradient = gradient.to(x.dtype)
    of_x = _product(gradient, weight) if needed[0] else None
    of_weight = _product(as_rows(gradient).mT, as_rows(x)) if needed[1] else None
    return of_x, of_weight, of_bias


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Without the settings, which would cost `ctx` a dictionary on the commonest call of all."""
    ctx.save_for_backward(inputs[0], inputs[1], inputs[2])


def _backward_linear(ctx: Any, gradient: Tensor) -> Gradients:
    x, weight, bias = ctx.saved_tensors
    return *linear_gradients(gradient, x, weight, bias, ctx.needs_input_grad), None, None


def keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, _, weight, scale, ctx.scheme, bias, *_ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(weight, scale, bias)


def quantized_linear_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    """As if x had not been quantized."""
    weight, scale, bias = ctx.saved_tensors
    of_x = None
    if ctx.needs_input_grad[0] and ctx.dtype in FLOATS:
        wide = call(DEQUANTIZE, weight, scale, ctx.scheme, ctx.dtype)
        of_x = _product(gradient.to(ctx.dtype), wide)
    of_bias = sum_to(gradient, bias) if ctx.needs_input_grad[6] else None
    return of_x, *(None,) * 5, of_bias, None, None


LINEAR = operator("linear", _fake_linear, _backward_linear, _keep_operands)
LINEAR_QUANTIZED = operator(
    "linear_quantized", _fake_linear_quantized, quantized_linear_gradients, keep_weight
)
