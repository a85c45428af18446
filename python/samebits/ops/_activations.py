"""Operations on each value alone: activations, and the residual's sum."""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from .._torch_compat import check_shape
from ._library import call
from ._quantize import Quant, call_quantizing, quantizing_operator
from ._quantized import Quantized
from ._registration import Gradients, fake_like, keep_tensors, operator


class Activation(NamedTuple):
    """The operators of an entry of `kActivations`. If it is gated, x is [gate | up]."""

    is_gated: bool
    plain: Any
    quantized: Any


#: By their names. The tests and the soak run whatever is here.
ACTIVATIONS: dict[str, Activation] = {}


def _define(name: str, backward: Callable[..., Gradients], *, is_gated: bool) -> None:
    """`backward` finds x in `ctx.saved_tensors`."""

    def halved(x: Tensor) -> Tensor:
        check_shape(
            x.dim() > 0 and x.shape[-1] % 2 == 0,
            lambda: f"{name}: x has shape {list(x.shape)}; expected [..., 2 * N]",
        )
        return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))

    fake: Callable[..., Tensor] = halved if is_gated else fake_like
    plain = operator(name, fake, backward, keep_tensors(1))
    ACTIVATIONS[name] = Activation(is_gated, plain, quantizing_operator(f"{name}_quantized", fake))


def _activate(name: str, x: Tensor, quant: Quant | None) -> Any:
    if quant is None:
        return call(ACTIVATIONS[name].plain, x)
    return call_quantizing(name, ACTIVATIONS[name].quantized, quant, x)[0]


@overload
def relu2(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def relu2(x: Tensor, *, quant: Quant) -> Quantized: ...
def relu2(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`relu(x) ** 2`."""
    return _activate("relu2", x, quant)


def _backward_relu2(ctx: Any, gradient: Tensor) -> Gradients:
    (x,) = ctx.saved_tensors
    return ((2 * x.float().relu() * gradient).to(x.dtype),)


_define("relu2", _backward_relu2, is_gated=False)


@overload
def silu_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def silu_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def silu_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`silu(gate) * up`, where the last dimension of x is [gate | up]."""
    return _activate("silu_mul", x, quant)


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


_define("silu_mul", _backward_silu_mul, is_gated=True)
SILU_MUL_APART = operator("silu_mul_apart", fake_like, _backward_silu_mul_apart, keep_tensors(2))


def _backward_add(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, gradient


ADD = operator("add", fake_like, _backward_add)
