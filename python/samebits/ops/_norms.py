"""RMSNorm, alone or after the residual's sum."""

from typing import Any, overload

from torch import Tensor

from ._library import FLOATS, call
from ._quantize import Quant, call_quantizing, quantizing_operator
from ._quantized import Quantized
from ._registration import Gradients, fake_like, gradient_operator, keep_tensors, operator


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
        return call(RMS_NORM, x, weight, eps)
    return call_quantizing("rms_norm", RMS_NORM_QUANTIZED, quant, x, weight, eps)[0]


def _formula(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    of_total: Tensor | None,
    eps: float,
    wants_weight: bool,
) -> Gradients:
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    normalized, weighted = x * inverse, gradient if weight is None else gradient * weight
    of_x = (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)) * inverse
    of_weight = (gradient * normalized).sum_to_size(x.shape[-1]) if wants_weight else None
    return of_x if of_total is None else of_x + of_total, of_weight


def _fake_gradients(gradient: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> Gradients:
    like = x if weight is None else weight
    return fake_like(x), like.new_empty(like.shape if others[-1] else 0)


_GRADIENTS = gradient_operator("rms_norm_gradient", _fake_gradients, _formula, 4)


def _norm_gradients(
    ctx: Any, gradient: Tensor, of_total: Tensor | None, wants_weight: bool
) -> Gradients:
    of_x, of_weight = call(
        _GRADIENTS, gradient, *ctx.saved_tensors, of_total, *ctx.settings, wants_weight
    )
    return of_x, of_weight if wants_weight else None


def _backward_rms_norm(ctx: Any, gradient: Tensor) -> Gradients:
    return *_norm_gradients(ctx, gradient, None, ctx.needs_input_grad[1]), None


RMS_NORM = operator("rms_norm", fake_like, _backward_rms_norm, keep_tensors(2))
RMS_NORM_QUANTIZED = quantizing_operator("rms_norm_quantized", fake_like)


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
    if x.dtype != residual.dtype and x.dtype in FLOATS and residual.dtype in FLOATS:
        x, residual = x.float(), residual.float()  # as `+` would promote them
    if quant is None:
        return call(ADD_RMS_NORM, x, residual, weight, eps)
    return tuple(
        call_quantizing("add_rms_norm", ADD_RMS_NORM_QUANTIZED, quant, x, residual, weight, eps)
    )


def _fake_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _keep_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    keep_tensors(2)(ctx, (output[1], *inputs[2:]), output)


def _backward_add_rms_norm(ctx: Any, gradient: Tensor, of_total: Tensor) -> Gradients:
    of_both, of_weight = _norm_gradients(ctx, gradient, of_total, ctx.needs_input_grad[2])
    return of_both, of_both, of_weight, None


def _of_total_alone(ctx: Any, of_data: Tensor, of_scale: Tensor, of_total: Tensor) -> Gradients:
    return of_total, of_total, None, None, None, None


ADD_RMS_NORM = operator("add_rms_norm", _fake_add_rms_norm, _backward_add_rms_norm, _keep_total)
ADD_RMS_NORM_QUANTIZED = quantizing_operator(
    "add_rms_norm_quantized", _fake_add_rms_norm, _of_total_alone
)
