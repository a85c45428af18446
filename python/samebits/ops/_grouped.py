"""Products in which each expert has its own rows, and the ways into and out of those rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import check_shape
from ._autocast import autocast
from ._exact_sums import Spans
from ._library import call
from ._quantized import DEQUANTIZE, NUMBERS, Quantized
from ._registration import Gradients, keep_tensors, operator, refuse_second_derivative


def _parts(name: str, operand: Tensor | Quantized, scheme: str) -> tuple[Tensor, Tensor | None]:
    if not isinstance(operand, Quantized):
        return operand, None
    if operand.scheme != scheme:
        raise RuntimeError(f"grouped_linear: {name} is {operand.scheme!r}; expected {scheme!r}")
    return operand.data, operand.scale


def grouped_linear(
    x: Tensor | Quantized, weight: Tensor | Quantized, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Multiplies each row of `x[rows, K]` by its expert's part of `weight[experts, N, K]`, and adds
    its part of `bias[experts, N]`. A row has the bits that `samebits.linear` gives it.

    `offsets` is [experts + 1] in int32 or int64, and expert e has the rows from `offsets[e]` up to
    `offsets[e + 1]`. Rows of no expert give zeros. The offsets are read on the device, so a CUDA
    graph follows them. The CPU refuses offsets that fall or are out of range. On a GPU their result
    is undefined.

    The weight may be `Quantized` as "block". x is then "group", or is quantized so first.
    """
    x, weight, bias = autocast(x, weight, bias)
    (left, x_scale), (right, scale) = _parts("x", x, "group"), _parts("weight", weight, "block")
    operands = left, right, bias, offsets, None, None, x_scale, scale
    result: Tensor = call(GROUPED_LINEAR, *operands, x.dtype, False, True)
    return result


def groups_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """For offsets that start at 0. A row past the last group has the count of groups."""
    every = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:].contiguous(), every, right=True)


class ExpertTerms(NamedTuple):
    """The receiver of `ExpertRows.offsets`, if the experts' gradients are summed exactly."""

    spans: Spans
    #: Of this rank's experts, for the sum that is x's gradient.
    shards: int


class ExpertRows(NamedTuple):
    """A row for each choice of an expert, sorted by expert. See samebits/experts.h."""

    offsets: Tensor
    tokens: Tensor
    places: Tensor

    @classmethod
    def of(cls, choices: Tensor, experts: range) -> "ExpertRows":
        """`choices` is [tokens, k]. One of another expert gets no row."""
        return cls(*call(SORT_BY_EXPERT, choices, experts.start, experts.stop - experts.start))

    def first_product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gates: bool = False
    ) -> Tensor:
        """Of the tokens' x. If it `gates`, it is followed by `silu_mul`, and has no gradient."""
        return _product(x, weight, self.offsets, bias, self.tokens, self.places, gates, not gates)

    def last_product(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """For `combine`, which does not read the rows of no expert."""
        return _product(rows, weight, self.offsets, bias, clears=False)

    def combine(self, rows: Tensor, weights: Tensor, shards: int) -> Tensor:
        result: Tensor = call(COMBINE, rows, weights, self.places, self.offsets, shards)
        return result


def _product(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    tokens: Tensor | None = None,
    places: Tensor | None = None,
    gates: bool = False,
    clears: bool = True,
) -> Tensor:
    operands = x, weight, bias, offsets, tokens, places, None, None
    result: Tensor = call(GROUPED_LINEAR, *operands, x.dtype, gates, clears)
    return result


def _fake_grouped_linear(
    x: Tensor, weight: Tensor, bias: Any, offsets: Tensor, tokens: Tensor | None, *others: Any
) -> Tensor:
    def problem() -> str:
        return (
            f"grouped_linear: x has shape {list(x.shape)} and weight has shape "
            f"{list(weight.shape)}; expected [rows, K] and [experts, N, K]"
        )

    check_shape(x.dim() == 2 and weight.dim() == 3, problem)
    check_shape(x.shape[1] == weight.shape[2], problem)
    dtype, gates, _ = others[-3:]
    rows = (x if tokens is None else tokens).shape[0]
    return x.new_empty(rows, weight.shape[1] // (1 + gates), dtype=dtype)


def _backward_grouped_linear(ctx: Any, gradient: Tensor) -> Gradients:
    x, weight, bias, offsets, tokens, places, x_scale, scale = ctx.saved_tensors
    needed, (_, weight_sums, bias_sums, terms, *_) = ctx.needs_input_grad, ctx.receivers
    if ctx.settings[1]:
        raise RuntimeError("grouped_linear: with its gate fused, it has no gradient")
    of_x = of_weight = of_bias = None
    if needed[0] and x_scale is None:  # as if it had not been quantized
        wide = weight if scale is None else call(DEQUANTIZE, weight, scale, _BLOCK, x.dtype)
        of_x = _product(gradient.to(x.dtype), wide.mT, offsets, clears=tokens is None)
        if tokens is not None:
            of_x = call(COMBINE, of_x, None, places, offsets, terms.shards if terms else 1)
    if needed[1] and scale is None:
        pair = gradient.to(x.dtype), x if tokens is None else call(GATHER_ROWS, x, tokens)
        if weight_sums is not None:
            weight_sums.add_products(*pair, terms.spans)
        elif weight.stride(2) > weight.stride(1):  # in its layout, which saves autograd a copy
            of_weight = call(WEIGHT_GRADIENT, *pair[::-1], offsets).mT
        else:
            of_weight = call(WEIGHT_GRADIENT, *pair, offsets)
    if bias_sums is not None:
        bias_sums.add_rows(gradient, groups_of_rows(offsets, len(gradient)))
    elif needed[2]:  # eight columns, which the fast kernel needs
        ones = gradient.new_ones(gradient.shape[0], 8)
        of_bias = call(WEIGHT_GRADIENT, gradient, ones, offsets)[..., 0].to(bias.dtype)
    return of_x, of_weight, of_bias, *(None,) * 8


def _fake_weight_gradient(gradient: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1, gradient.shape[1], x.shape[1])


def _backward_weight_gradient(ctx: Any, of_result: Tensor) -> Gradients:
    gradient, x, offsets = ctx.saved_tensors
    return _product(x, of_result, offsets), _product(gradient, of_result.mT, offsets), None


def _fake_sort(choices: Tensor, first: int, count: int) -> tuple[Tensor, ...]:
    shapes = (count + 1,), (choices.numel(),), choices.shape
    return tuple(choices.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _fake_combine(rows: Tensor, weights: Tensor | None, places: Tensor, *_: object) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


def _backward_combine(ctx: Any, gradient: Tensor) -> Gradients:
    rows, weights, *order = ctx.saved_tensors
    if weights is None:  # it summed a gradient
        _REFUSE()
    return *call(COMBINE_GRADIENT, gradient, rows, weights, *order), None, None, None


_BLOCK = NUMBERS["block"]
_REFUSE = refuse_second_derivative("Experts")
GROUPED_LINEAR = operator(
    "grouped_linear", _fake_grouped_linear, _backward_grouped_linear, keep_tensors(8)
)
WEIGHT_GRADIENT = operator(
    "grouped_weight_gradient", _fake_weight_gradient, _backward_weight_gradient, keep_tensors(3)
)
SORT_BY_EXPERT = operator("sort_by_expert", _fake_sort)
GATHER_ROWS = operator(
    "gather_rows", lambda x, tokens: x.new_empty(tokens.shape[0], x.shape[1]), _REFUSE
)
COMBINE = operator("combine", _fake_combine, _backward_combine, keep_tensors(4))
COMBINE_GRADIENT = operator(
    "combine_gradient",
    lambda _, rows, weights, *__: (rows.new_empty(rows.shape), weights.new_empty(weights.shape)),
    _REFUSE,
)
