"""Sums that no order can change, and the way that a weight's gradient reaches them.

A tensor from `with_receiver` stands in for a parameter in one call. The operator that uses it hands
each term of its gradient to the receiver, and gives autograd none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import is_whole_backward
from ._library import call
from ._registration import RECEIVER, fake_like, operator

#: As in samebits/exact_sums.h.
UNIT_EXPONENTS = range(-100, 1)
SQUARE_LIMBS, SQUARE_LIMB_BITS, SQUARE_UNIT_BITS = 3, 21, 58

ALL = slice(None)


class Spans(NamedTuple):
    """Where each sequence's rows start and end in each group: [groups, sequences]. If there is an
    `order`, that is among the rows which it picks."""

    starts: Tensor
    ends: Tensor
    order: Tensor | None = None


class Sums:
    """One parameter's, which take memory from their first term until `take`. `collect` turns them
    into those of the parameter, if they have another shape or other ranks have terms too."""

    def __init__(
        self,
        shape: tuple[int, ...],
        unit_exponent: int,
        collect: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._shape, self._unit_exponent, self._collect = shape, unit_exponent, collect
        self._values: Tensor | None = None
        #: It is 1 once a term has overflowed, and None before the first.
        self.overflow: Tensor | None = None
        self.is_closed = False

    def _operands(self, like: Tensor, rank: int, rows: slice = ALL) -> tuple[Any, ...]:
        """As the operators take them, with that many dimensions."""
        if not is_whole_backward():
            raise RuntimeError(
                "Gradients: torch.autograd.grad and backward(inputs=...) would add to only some of "
                "the sums; call backward() without inputs, or close the Gradients first"
            )
        if self.is_closed:
            raise RuntimeError(
                "Gradients: it was closed after this forward pass, so nothing would read these "
                "gradients; call backward() and finish() first"
            )
        if self._values is None:
            self._values = like.new_zeros(self._shape, dtype=torch.int64)
            self.overflow = like.new_zeros(1, dtype=torch.int64)
        values = self._values[rows]
        return values[(None,) * (rank - values.dim())], self.overflow, self._unit_exponent

    def add_products(self, gradient: Tensor, x: Tensor, spans: Spans, rows: slice = ALL) -> None:
        """`gradient.T @ x` for each span. The gradient may be of only some `rows` of a matrix."""
        if spans.order is not None:
            gradient, x = gradient[spans.order], x[spans.order]
        call(ADD_PRODUCTS, *self._operands(x, 3, rows), gradient, x, spans.starts, spans.ends)

    def add_rows(
        self, terms: Tensor, targets: Tensor | None = None, factors: Tensor | None = None
    ) -> None:
        """See `samebits::add_rows`."""
        call(ADD_ROWS, *self._operands(terms, 2), terms, targets, factors)

    def add_norm_terms(self, gradient: Tensor, *others: Any) -> Tensor:
        """Runs a norm's backward pass on rows, and returns the gradient of its x."""
        result: Tensor = call(ADD_NORM_TERMS, *self._operands(gradient, 2), gradient, *others)
        return result

    def take(self) -> Tensor | None:
        """The parameter's sums, if there have been terms. They then start again."""
        values = self._values
        self.clear()
        return values if values is None or self._collect is None else self._collect(values)

    def clear(self) -> None:
        self._values = self.overflow = None


def _refuse_ordinary(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(
            "Gradients: a weight was cast or compiled on its way to a kernel, so its gradient "
            "would depend on the batch; run the model eagerly, with no autocast to another type"
        )


def with_receiver(used: Tensor, receiver: object) -> Tensor:
    """The same values. With no receiver, they get no gradient."""
    stand_in = used.detach()
    if receiver is not None:
        setattr(stand_in.requires_grad_(), RECEIVER, receiver)
        stand_in.register_hook(_refuse_ordinary)
    return stand_in


ADD_PRODUCTS = operator("add_products", lambda *_: None)
ADD_ROWS = operator("add_rows", lambda *_: None)
ADD_NORM_TERMS = operator("add_norm_terms", lambda *arguments: fake_like(arguments[4]))
READ_SUMS = operator(
    "read_sums", lambda sums, *others: sums.new_empty(sums.shape, dtype=others[-1])
)
ADD_SQUARES = operator("add_squares", lambda *_: None)
ROW_CHECKSUMS = operator("row_checksums", lambda *_: None)
ADAMW = operator("adamw", lambda *_: None)
