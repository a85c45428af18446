"""Operations on each value alone: activations, and the residual's sum."""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from .._torch_compat import check_shape
from ._library import call
from ._quantize import Quant, call_quantizing, quantizing_operator
from ._quantized import Quantized
from ._registration import Gradients, fake_like, gradient_operator, keep_tensors, operator


class Activation(NamedTuple):
    """The operators of an entry of `kActivations`. If it is gated, x is [gate | up]."""

    is_gated: bool
    plain: Any
    quantized: Any


#: By their names. The tests and the soak run whatever is here.
ACTIVATIONS: dict[str, Activation] = {}


def _define(name: str, formula: Callable[..., Tensor], *, is_gated: bool) -> None:
    """`formula(gradient, x)` is x's gradient in PyTorch's operations, for second derivatives."""
    of_x = gradient_operator(
        f"{name}_gradient", lambda _, x: fake_like(x), lambda *both: [formula(*both)], 2
    )

    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return (call(of_x, gradient, *ctx.saved_tensors),)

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


_define("relu2", lambda gradient, x: 2 * x.relu() * gradient, is_gated=False)


@overload
def silu_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def silu_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def silu_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`silu(gate) * up`, where the last dimension of x is [gate | up]."""
    return _activate("silu_mul", x, quant)


def _silu_mul_formula(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.sigmoid()
    return gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid


def _backward_silu_mul_apart(ctx: Any, gradient: Tensor) -> Gradients:
    return tuple(call(_OF_GATE_AND_UP, gradient, *ctx.saved_tensors))


_define(
    "silu_mul",
    lambda gradient, x: torch.cat(_silu_mul_formula(gradient, *x.tensor_split(2, -1)), -1),
    is_gated=True,
)
SILU_MUL_APART = operator("silu_mul_apart", fake_like, _backward_silu_mul_apart, keep_tensors(2))
_OF_GATE_AND_UP = gradient_operator(
    "silu_mul_apart_gradient", lambda _, *both: tuple(map(fake_like, both)), _silu_mul_formula, 3
)


def _backward_add(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, gradient


ADD = operator("add", fake_like, _backward_add)
