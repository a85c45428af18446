"""Operations on each value alone: activations, the soft cap, and the residual's sum."""

import math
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
    #: For a gated one: takes the gate and `up` as two tensors.
    apart: Any = None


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


def _define_gated(name: str, formula: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """`formula(gradient, gate, up)` gives the gradients of both."""
    _define(name, lambda g, x: torch.cat(formula(g, *x.tensor_split(2, -1)), -1), is_gated=True)
    of_both = gradient_operator(
        f"{name}_apart_gradient", lambda _, *both: tuple(map(fake_like, both)), formula, 3
    )

    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return tuple(call(of_both, gradient, *ctx.saved_tensors))

    apart = operator(f"{name}_apart", fake_like, backward, keep_tensors(2))
    ACTIVATIONS[name] = ACTIVATIONS[name]._replace(apart=apart)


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


_define_gated("silu_mul", _silu_mul_formula)
SILU_MUL_APART = ACTIVATIONS["silu_mul"].apart


@overload
def gelu_tanh_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def gelu_tanh_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def gelu_tanh_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`gelu(gate, approximate="tanh") * up`, where the last dimension of x is [gate | up]."""
    return _activate("gelu_tanh_mul", x, quant)


def _gelu_tanh_mul_formula(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    linear, cubic = math.sqrt(2 / math.pi) * gate, 0.044715 * gate.square()
    t = (linear * (1 + cubic)).tanh()
    slope = (1 + t + linear * (1 + 3 * cubic) * (1 - t.square())) / 2
    return gradient * up * slope, gradient * gate * (1 + t) / 2


_define_gated("gelu_tanh_mul", _gelu_tanh_mul_formula)


@overload
def sigmoid_mul(x: Tensor, *, quant: None = None) -> Tensor: ...
@overload
def sigmoid_mul(x: Tensor, *, quant: Quant) -> Quantized: ...
def sigmoid_mul(x: Tensor, *, quant: Quant | None = None) -> Any:
    """`sigmoid(gate) * up`, where the last dimension of x is [gate | up]."""
    return _activate("sigmoid_mul", x, quant)


def _sigmoid_mul_formula(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.sigmoid()
    return gradient * up * sigmoid * (1 - sigmoid), gradient * sigmoid


_define_gated("sigmoid_mul", _sigmoid_mul_formula)
SIGMOID_MUL_APART = ACTIVATIONS["sigmoid_mul"].apart


def softcap(x: Tensor, cap: float) -> Tensor:
    """`cap * tanh(x / cap)`, computed in fp32 and rounded once, as Gemma 2 bounds its logits."""
    result: Tensor = call(SOFTCAP, x, cap)
    return result


def _backward_softcap(ctx: Any, gradient: Tensor) -> Gradients:
    return call(OF_UNCAPPED, gradient, *ctx.saved_tensors, *ctx.settings, gradient.dtype), None


SOFTCAP = operator("softcap", fake_like, _backward_softcap, keep_tensors(1))
OF_UNCAPPED = gradient_operator(
    "softcap_gradient",
    lambda _, x, cap, dtype: x.new_empty(x.shape, dtype=dtype),
    lambda gradient, x, cap, _: [gradient * (1 - (x / cap).tanh().square())],
    2,
)


def _backward_add(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, gradient


ADD = operator("add", fake_like, _backward_add)
