"""Choosing a token's experts."""

from typing import Any

import torch
from torch import Tensor

from . import _reductions
from ._library import call
from ._matmul import as_rows
from ._registration import Gradients, operator

SCORINGS = ("softmax", "sigmoid")
#: As in samebits/experts.h.
MAX_EXPERTS, MAX_CHOICES, MAX_EXPERT_SHARDS = 1024, 32, 64


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses k experts for each row of `logits[..., experts]`, and returns their weights in fp32
    and their numbers in int64. Both are [..., k], best first.

    A tie goes to the lower expert, and a NaN counts as the best. `scoring` is "softmax", over all
    experts, or "sigmoid". A weight is its expert's score, divided by the sum of the chosen scores
    if `renormalize`, and times `scale`. So with the defaults it is a softmax over the chosen.

    `bias` is [experts]. It is added to the scores for choosing only, and has no gradient.
    """
    if scoring not in SCORINGS:
        raise RuntimeError(f"route: scoring={scoring!r}; expected one of {SCORINGS}")
    if logits.dim() == 0:
        raise RuntimeError("route: logits is a scalar; expected [..., experts]")
    *leading, count = logits.shape
    if not isinstance(k, int) or not 1 <= k <= min(count, MAX_CHOICES):
        raise RuntimeError(
            f"route: k={k!r} of {count} experts; expected 1 to {min(count, MAX_CHOICES)}"
        )
    settings = k, scoring == "sigmoid", renormalize, scale
    weights, experts = call(ROUTE, as_rows(logits), bias, *settings)
    return weights.view(*leading, k), experts.view(*leading, k)


def sigmoid(x: Tensor) -> Tensor:
    """In fp32: the weight of an expert that is alone."""
    return route(x[..., None], 1, scoring="sigmoid", renormalize=False)[0][..., 0]


def _fake_route(logits: Tensor, bias: Tensor | None, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.settings = inputs[3:]


def _backward(ctx: Any, gradient: Tensor, _: object) -> Gradients:
    (logits, weights, experts), (is_sigmoid, renormalize, scale) = ctx.saved_tensors, ctx.settings
    terms = gradient * weights
    total = _reductions.sum(terms, -1, keepdim=True)
    if renormalize:
        terms = terms - weights * (total * (1 / scale))
    if is_sigmoid:
        terms = terms * sigmoid(-logits.gather(1, experts))
    result = terms.new_zeros(logits.shape).scatter(1, experts, terms)
    if not is_sigmoid and not renormalize:
        result = result - _reductions.softmax(logits.float(), -1) * total
    return result.to(logits.dtype), *(None,) * 5


ROUTE = operator("route", _fake_route, _backward, _keep)
