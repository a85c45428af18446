"""The operators' gradients. They repeat on one device and shape, but the laws do not cover them.

They are made of differentiable steps, so they can be differentiated again. A quantized tensor has
none, but a product with a quantized weight has them for a plain x and the bias.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _library as ops

Gradients = tuple[Tensor | None, ...]


def _product(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = ops.call(ops.MATMUL, a, b, 1, None)
    return result


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undoes broadcasting."""
    return gradient.sum_to_size(like.shape).to(like.dtype)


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
        of_a = _sum_to(_product(gradient, right.mT), left).reshape(a.shape)
    if needed[1]:
        if right.dim() == 2:  # one product over all rows, instead of one for each item
            left, gradient = _as_rows(left), _as_rows(gradient)
        of_b = _sum_to(_product(left.mT, gradient), right).reshape(b.shape)
    return of_a, of_b


def _matmul(ctx: Any, gradient: Tensor) -> Gradients:
    a, b = ctx.saved_tensors
    return *_product_gradients(gradient, a, b, ctx.needs_input_grad), None, None


def _addmm(ctx: Any, gradient: Tensor) -> Gradients:
    addend, a, b = ctx.saved_tensors
    beta, alpha, _ = ctx.settings
    of_addend = _sum_to(gradient * beta, addend) if ctx.needs_input_grad[0] else None
    of_product = _product_gradients(gradient * alpha, a, b, ctx.needs_input_grad[1:])
    return of_addend, *of_product, None, None, None


def linear_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, needed: Sequence[bool]
) -> Gradients:
    of_bias = _sum_to(gradient.to(bias.dtype), bias) if bias is not None and needed[2] else None
    gradient = gradient.to(x.dtype)
    of_x = _product(gradient, weight) if needed[0] else None
    of_weight = _product(_as_rows(gradient).mT, _as_rows(x)) if needed[1] else None
    return of_x, of_weight, of_bias


def _linear(ctx: Any, gradient: Tensor) -> Gradients:
    x, weight, bias = ctx.saved_tensors
    return *linear_gradients(gradient, x, weight, bias, ctx.needs_input_grad), None, None


def quantized_linear_gradients(ctx: Any, gradient: Tensor) -> Gradients:
    """As if x had not been quantized."""
    weight, scale, bias = ctx.saved_tensors
    of_x = None
    if ctx.needs_input_grad[0] and ctx.dtype in ops.FLOATS:
        wide = ops.call(ops.DEQUANTIZE, weight, scale, ctx.scheme, ctx.dtype)
        of_x = _product(gradient.to(ctx.dtype), wide)
    of_bias = _sum_to(gradient.to(bias.dtype), bias) if ctx.needs_input_grad[6] else None
    return of_x, *(None,) * 5, of_bias, None, None


def _relu2(ctx: Any, gradient: Tensor) -> Gradients:
    (x,) = ctx.saved_tensors
    return ((2 * x.float().relu() * gradient).to(x.dtype),)


def _gated_gradients(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    wide = gate.float()
    sigmoid = wide.sigmoid()
    of_up = gradient * wide * sigmoid
    of_gate = up * (gradient * sigmoid + of_up * (1 - sigmoid))
    return of_gate.to(gate.dtype), of_up.to(up.dtype)


def _silu_mul(ctx: Any, gradient: Tensor) -> Gradients:
    (x,) = ctx.saved_tensors
    return (torch.cat(_gated_gradients(gradient, *x.tensor_split(2, -1)), -1),)


def _silu_mul_apart(ctx: Any, gradient: Tensor) -> Gradients:
    return _gated_gradients(gradient, *ctx.saved_tensors)


def _add(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, gradient


def _rope(ctx: Any, of_q: Tensor, of_k: Tensor) -> Gradients:
    positions, frequencies = ctx.saved_tensors
    return *ops.call(ops.ROPE, of_q, of_k, positions, -frequencies, ctx.factor), None, None, None


def _norm_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    """That of x is left in fp32."""
    gradient, wide = gradient.float(), x.float()
    inverse = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    normalized = wide * inverse
    of_weight = None
    if weight is not None:
        of_weight = _sum_to(gradient * normalized, weight) if weight.requires_grad else None
        gradient = gradient * weight
    along = (gradient * normalized).mean(-1, keepdim=True)
    return (gradient - normalized * along) * inverse, of_weight


def _rms_norm(ctx: Any, gradient: Tensor) -> Gradients:
    x, weight = ctx.saved_tensors
    of_x, of_weight = _norm_gradients(gradient, x, weight, *ctx.settings)
    return of_x.to(x.dtype), of_weight, None


def _add_rms_norm(ctx: Any, gradient: Tensor, of_total: Tensor) -> Gradients:
    total, weight = ctx.saved_tensors
    through_norm, of_weight = _norm_gradients(gradient, total, weight, *ctx.settings)
    of_both = (through_norm + of_total).to(total.dtype)
    return of_both, of_both, of_weight, None


def _of_total_alone(ctx: Any, of_data: Tensor, of_scale: Tensor, of_total: Tensor) -> Gradients:
    return of_total, of_total, None, None, None, None


def _none(ctx: Any, *gradients: Tensor) -> Gradients:
    return (None,) * len(ctx.needs_input_grad)


def _softmax_gradient(stock: Callable[..., Tensor]) -> Callable[..., Gradients]:
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (y,) = ctx.saved_tensors
        return stock(gradient, y, ctx.dim, y.dtype).to(ctx.dtype), None, None

    return backward


def _sum(ctx: Any, gradient: Tensor) -> Gradients:
    gradient = gradient.to(ctx.dtype)
    return gradient[..., None].expand(ctx.shape) if ctx.shape else gradient, None


def _mean(ctx: Any, gradient: Tensor) -> Gradients:
    return _sum(ctx, gradient / ctx.shape[-1] if ctx.shape else gradient)


def _keep_tensors(count: int) -> Callable[..., None]:
    """Keeps the first `count` inputs, which are tensors, and the others as settings."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.settings = inputs[count:]

    return keep


def _keep_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _keep_tensors(2)(ctx, (output[1], *inputs[2:]), output)


def _keep_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dtype, ctx.dim = inputs[0].dtype, inputs[1]


def _keep_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype, ctx.shape = inputs[0].dtype, inputs[0].shape


def _keep_angles(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.factor = inputs[4]


def keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, _, weight, scale, ctx.scheme, bias, *_ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(weight, scale, bias)


def _end_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    """At a quantized tensor's data and scale, or at what was made from those."""
    ctx.mark_non_differentiable(*((output,) if isinstance(output, Tensor) else output[:2]))
    ctx.set_materialize_grads(False)


for _op, _backward, _keep in (
    (ops.MATMUL, _matmul, _keep_tensors(2)),
    (ops.ADDMM, _addmm, _keep_tensors(3)),
    (ops.LINEAR, _linear, _keep_tensors(3)),
    (ops.RMS_NORM, _rms_norm, _keep_tensors(2)),
    (ops.ADD_RMS_NORM, _add_rms_norm, _keep_total),
    (ops.SOFTMAX, _softmax_gradient(torch.ops.aten._softmax_backward_data), _keep_output),
    (ops.LOG_SOFTMAX, _softmax_gradient(torch.ops.aten._log_softmax_backward_data), _keep_output),
    (ops.SUM, _sum, _keep_shape),
    (ops.MEAN, _mean, _keep_shape),
    (ops.RELU2, _relu2, _keep_tensors(1)),
    (ops.SILU_MUL, _silu_mul, _keep_tensors(1)),
    (ops.SILU_MUL_APART, _silu_mul_apart, _keep_tensors(2)),
    (ops.ADD, _add, None),
    (ops.ROPE, _rope, _keep_angles),
    (ops.QUANTIZE, _none, _end_gradient),
    (ops.RELU2_QUANTIZED, _none, _end_gradient),
    (ops.SILU_MUL_QUANTIZED, _none, _end_gradient),
    (ops.RMS_NORM_QUANTIZED, _none, _end_gradient),
    (ops.ADD_RMS_NORM_QUANTIZED, _of_total_alone, _end_gradient),
    (ops.DEQUANTIZE, _none, _end_gradient),
    (ops.LINEAR_QUANTIZED, quantized_linear_gradients, keep_weight),
):
    torch.library.register_autograd(_op, _backward, setup_context=_keep)
