"""Quantizes to FP8, alone or as the last step of another operator. The result has no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import check_shape
from ._library import call
from ._quantized import NUMBERS, SCHEMES, Quantized, scale_dtype, scale_shape
from ._registration import Gradients, end_gradient, fake_like, no_gradients, operator

Quant = Tensor | str

_COMPUTED = tuple(scheme for scheme in SCHEMES if scheme != "static")


def scheme_of(name: str, quant: Quant) -> tuple[str, Tensor | None]:
    """The scheme that `quant=` asks for, and the scale if it gives one."""
    if isinstance(quant, Tensor):
        return "static", quant
    if quant not in _COMPUTED:
        raise RuntimeError(
            f"{name}: quant={quant!r}; expected an fp32 tensor as the scale, or one of {_COMPUTED}"
        )
    return quant, None


def quantized_like(y: Tensor, number: int) -> tuple[Tensor, Tensor]:
    """The data and the scale, for a scheme's number."""
    check_shape(y.dim() > 0, lambda: "quantize: x is a scalar; it needs at least one dimension")
    scheme = SCHEMES[number]
    shape = [0] if scheme == "static" else scale_shape(y.shape, scheme)
    data = y.new_empty(y.shape, dtype=torch.float8_e4m3fn)
    return data, y.new_empty(shape, dtype=scale_dtype(scheme))


def quantizing_operator(
    name: str, plain_fake: Callable[..., Any], backward: Callable[..., Gradients] = no_gradients
) -> Any:
    """An operator that gives the first result of a plain one as its data and its scale. Its last
    arguments are the scheme's number and the static scale."""

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        results = plain_fake(*arguments[:-2])
        y, *others = results if isinstance(results, tuple) else (results,)
        return *quantized_like(y, arguments[-2]), *others

    return operator(name, fake, backward, end_gradient)


def call_quantizing(name: str, op: Any, quant: Quant, x: Tensor, *arguments: object) -> Any:
    """Calls an operator whose first result is quantized, and returns a list of its results."""
    scheme, given = scheme_of(name, quant)
    data, scale, *others = call(op, x, *arguments, NUMBERS[scheme], given)
    return [Quantized(data, scale if given is None else given, scheme, x.dtype), *others]


QUANTIZE = quantizing_operator("quantize", fake_like)


def quantize(x: Tensor, quant: Quant) -> Quantized:
    """Quantizes x to FP8 (e4m3).

    `quant` names the scheme by which the scales are computed: "tensor", "token", "group", "block"
    or "mxfp8"; see `Quantized`. Or it is a static scale: a tensor of one fp32 value on x's device.

    Other functions take `quant=` too. They return the same bits as `quantize` of their usual
    result, from one fused kernel.
    """
    result: Quantized = call_quantizing("quantize", QUANTIZE, quant, x)[0]
    return result
