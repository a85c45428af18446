"""Operations on each value alone: activations, and the residual's sum."""

from typing import Any, overload

import torch
from torch import Tensor

from .._torch_compat import check_shape
from ._library import call
from ._quantize import Quant, call_quantizing, quantizing_operator
from ._quantized import Quantized
from ._registration import Gradients, fake_like, keep_tensors, operator


@overload
def relu2(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def relu2(x: Tensor, *, quant: Quant) -> Quantized: ...
def relu2(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`relu(x) ** 2`."""
    if quant is None:
        return call(RELU2, x)
    return call_quantizing("relu2", RELU2_QUANTIZED, quant, x)[0]


def _backward_relu2(ctx: Any, gradient: Tensor) -> Gradients:
    (x,) = ctx.saved_tensors
    return ((2 * x.float().relu() * gradient).to(x.dtype),)


RELU2 = operator("relu2", fake_like, _backward_relu2, keep_tensors(1))
RELU2_QUANTIZED = quantizing_operator("relu2_quantized", fake_like)


@overload
def silu_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def silu_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def silu_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`silu(gate) * up`, where the last dimension of x is [gate | up]."""
    if quant is None:
        return call(SILU_MUL, x)
    return call_quantizing("silu_mul", SILU_MUL_QUANTIZED, quant, x)[0]


def _fake_silu_mul(x: Tensor) -> Tensor:
    check_shape(
        x.dim() > 0 and x.shape[-1] % 2 == 0,
        lambda: f"silu_mul: x has shape {list(x.shape)}; expected [..., 2 * N]",
    )
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _gated_gradients(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    wide = gate.float()
    sigmoid = wide.sigmoid()
    of_up = gradient * wide * sigmoid
    of_gate = up * (gradient * sigmoid + of_up * (1 - sigmoid))
    return of_gate.to(gate.dtype), of_up.to(up.dtype)


def _backward_silu_mul(ctx: Any, gradient: Tensor) -> Gradients:
    (x,) = ctx.saved_tensors
    return (torch.cat(_gated_gradients(gradient, *x.tensor_split(2, -1)), -1),)


def _backward_silu_mul_apart(ctx: Any, gradient: Tensor) -> Gradients:
    return _gated_gradients(gradient, *ctx.saved_tensors)


SILU_MUL = operator("silu_mul", _fake_silu_mul, _backward_silu_mul, keep_tensors(1))
SILU_MUL_QUANTIZED = quantizing_operator("silu_mul_quantized", _fake_silu_mul)
SILU_MUL_APART = operator("silu_mul_apart", fake_like, _backward_silu_mul_apart, keep_tensors(2))


def _backward_add(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, gradient


ADD = operator("add", fake_like, _backward_add)
