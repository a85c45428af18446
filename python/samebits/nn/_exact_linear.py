"""A linear layer's backward pass under `samebits.Gradients`. Its forward pass is as ever."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._autocast import autocast
from ..ops._matmul import as_rows, matmul
from ..ops._quantized import Quantized
from ..ops._registration import RECEIVER, Gradients, receiver_of
from ._accumulator import Accumulator
from ._columns import Reading, sum_over_features
from ._matrix_terms import MatrixTerms

Operand = Tensor | Quantized
#: Gives a layer's result, and the x and the weight that it multiplied.
Multiply = Callable[[Tensor], tuple[Tensor, Operand, Operand]]

_HOOKED = (
    "Gradients: a hook or a wrapper stands between attention or an MLP and one of its projections; "
    "it may look at the input, but not replace it or ask for its gradient"
)


@dataclasses.dataclass
class _Readers:
    """The layers that read one x. Each leaves here what x's gradient needs."""

    count: int = 0
    group: Any = None
    readings: dict[int, Reading] = dataclasses.field(default_factory=dict)


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, readers: _Readers) -> Tensor:
        ctx.readers, ctx.shape, ctx.dtype = readers, x.shape, x.dtype
        ctx.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Gradients:
        if gradient is not None:
            raise RuntimeError(_HOOKED)
        left = ctx.readers.readings
        readings = [left.pop(place) for place in sorted(left)]
        return sum_over_features(readings, ctx.readers.group).to(ctx.dtype).view(ctx.shape), None


def shared_input(x: Tensor) -> Tensor:
    """For the layers that have `Columns`. One product and one all-reduce give its gradient."""
    if not x.requires_grad:
        return x
    readers = _Readers()
    shared: Tensor = _SharedInput.apply(x, readers)
    setattr(shared, RECEIVER, readers)
    return shared


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, multiply: Multiply, *kept: Any) -> Tensor:
        ctx.terms, ctx.readers, ctx.place = kept
        y, *operands = multiply(x)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        ctx.schemes = [each.scheme if isinstance(each, Quantized) else None for each in operands]
        parts = [(t.data, t.scale) if isinstance(t, Quantized) else (t, None) for t in operands]
        ctx.save_for_backward(*parts[0], *parts[1])
        return y if ctx.terms.columns is None else ctx.terms.columns.repeated(y, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        saved, terms, gradient, of_x = ctx.saved_tensors, ctx.terms, as_rows(gradient), None

        def operand(i: int) -> Any:
            data, scale, scheme = saved[2 * i], saved[2 * i + 1], ctx.schemes[i]
            return data if scheme is None else Quantized(data, scale, scheme).dequantize(ctx.dtype)

        if terms.is_trained:
            terms.add(gradient, as_rows(operand(0)), terms.sequences.spans)
        if ctx.readers is not None:
            weight = terms.columns.repeated(operand(1), 0)
            ctx.readers.readings[ctx.place] = terms.columns, gradient, weight
        elif ctx.needs_input_grad[0]:
            of_x = matmul(gradient.to(ctx.dtype), operand(1)).view(ctx.shape)
        return of_x, *(None,) * 5


def exact_linear(
    accumulator: Accumulator, layer: Any, x: Any, multiply: Multiply, merged: Tensor | None = None
) -> Tensor:
    """`merged` is a weight that stands in for the layer's, and has its adapters for a receiver."""
    if x.dtype not in (torch.bfloat16, torch.float16) or autocast(x)[0].dtype != x.dtype:
        raise RuntimeError(
            f"Gradients: a layer's input is {x.dtype}; convert the model with compute_dtype="
            "torch.bfloat16 or torch.float16, and use no autocast to another type"
        )
    terms = MatrixTerms(accumulator, layer, x, receiver_of(merged) or ())
    readers, place = receiver_of(x) if terms.columns else None, 0
    if readers is not None:
        place, readers.count, readers.group = readers.count, readers.count + 1, terms.group
    elif terms.columns and x.requires_grad:
        raise RuntimeError(_HOOKED)
    # This brings the backward pass here even if x needs no gradient.
    trained = x.new_empty(0).requires_grad_(terms.is_trained)
    result: Tensor = _Linear.apply(x, trained, multiply, terms, readers, place)
    if terms.columns is None:  # what the others give goes on into one of these
        accumulator.watch_padding(result, terms.sequences)
    return result
