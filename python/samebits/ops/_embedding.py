"""Rows of a table, with a gradient that adds a token's rows in their order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._library import FLOATS, call
from ._registration import (
    Gradients,
    fake_like,
    operator,
    python_operator,
    receiver_of,
    refuse_second_derivative,
)


def embedding(tokens: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    """`F.embedding`."""
    if not (weight.requires_grad and torch.is_grad_enabled() and weight.dtype in FLOATS):
        return F.embedding(tokens, weight, padding_idx)
    result: Tensor = call(_EMBEDDING, tokens, weight, padding_idx)
    return result


def scaled(rows: Tensor, factor: float) -> Tensor:
    """`rows * factor`, where the factor is first rounded to their type, as Gemma's is."""
    result: Tensor = call(_SCALED, rows, factor)
    return result


def _product(rows: Tensor, factor: float) -> Tensor:
    return (rows * torch.tensor(factor, dtype=rows.dtype, device="cpu")).contiguous()


# An operator, since the compiler would leave out the roundings before and after a product.
_SCALED = python_operator(
    "scaled(Tensor rows, float factor) -> Tensor",
    _product,
    fake_like,
    lambda ctx, gradient: (scaled(gradient, *ctx.settings), None),
    lambda ctx, inputs, output: setattr(ctx, "settings", inputs[1:]),
)


def _rows(tokens: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    return F.embedding(tokens, weight)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, weight, ctx.padding_idx = inputs
    ctx.save_for_backward(tokens)
    ctx.vocabulary, ctx.receiver = weight.shape[0], receiver_of(weight)


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    tokens = ctx.saved_tensors[0].flatten()
    if ctx.padding_idx is not None:
        tokens = tokens.masked_fill(tokens == ctx.padding_idx, -1)
    rows = gradient.reshape(tokens.shape[0], gradient.shape[-1])
    if ctx.receiver is not None:
        ctx.receiver.add_rows(rows, tokens)
        return None, None, None
    return None, call(_GRADIENT, rows, *tokens.sort(stable=True), ctx.vocabulary), None


_EMBEDDING = python_operator(
    "embedding(Tensor tokens, Tensor weight, int? padding_idx) -> Tensor",
    _rows,
    _rows,
    _backward,
    _keep,
)
_GRADIENT = operator(
    "embedding_gradient",
    lambda rows, tokens, order, vocabulary: rows.new_empty(vocabulary, rows.shape[1]),
    refuse_second_derivative("embedding"),
)
