"""A mixture of experts. In a backward pass, `gradient` is that of the result."""

import itertools
import math

import torch
from torch import Tensor

from ._numbers import exp, fma, row_sum, tree
from ._products import linear
from ._rows import silu_mul, softmax

__all__ = ["combine", "combine_backward", "experts", "grouped_linear", "route", "route_backward"]


def _scores(logits: Tensor, scoring: str) -> Tensor:
    wide = logits.float()
    return softmax(wide) if scoring == "softmax" else (1 + exp(-wide)).reciprocal()


def _best(keys: list[float], k: int) -> list[int]:
    """NaN is the best of all, and a tie goes to the lower expert."""
    order = [(0, 0.0) if math.isnan(key) else (1, -key) for key in keys]
    return sorted(range(len(keys)), key=order.__getitem__)[:k]


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights and the experts, [tokens, k], of logits[tokens, experts]."""
    scores = _scores(logits, scoring)
    keys = logits if bias is None else scores + bias.float()
    chosen = torch.tensor([_best(row, k) for row in keys.tolist()], dtype=torch.int64).view(-1, k)
    weights = scores.gather(1, chosen)
    if renormalize:
        weights = weights / (row_sum(weights) + torch.tensor([1e-20]))
    return weights * torch.tensor([scale], dtype=torch.float32), chosen


def route_backward(
    gradient: Tensor,
    logits: Tensor,
    weights: Tensor,
    chosen: Tensor,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
) -> Tensor:
    """The logits' gradient, from `route`'s results and the gradient of its weights."""
    terms = gradient * weights
    total = row_sum(terms)
    if renormalize:
        terms = terms - weights * (total * torch.tensor([1 / scale]))
    if scoring == "sigmoid":
        terms = terms * _scores(-logits.gather(1, chosen), scoring)
    result = torch.zeros(logits.shape).scatter(1, chosen, terms)
    if scoring == "softmax" and not renormalize:
        result = result - _scores(logits, scoring) * total
    return result.to(logits.dtype)


def grouped_linear(x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """Rows of no expert are zeros."""
    result = x.new_zeros(len(x), w.shape[1])
    for expert, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        result[first:end] = linear(x[first:end], w[expert], None if bias is None else bias[expert])
    return result


def combine(rows: Tensor, chosen: Tensor, weights: Tensor, count: int, shards: int = 1) -> Tensor:
    """Each token's sum of rows[tokens, k, width]. `count` experts are cut into `shards` runs, and a
    choice of any other is skipped."""
    runs = torch.zeros(shards, len(rows), rows.shape[2])
    for token, own in enumerate(chosen.tolist()):
        for expert, choice in sorted((e, i) for i, e in enumerate(own) if 0 <= e < count):
            total = runs[expert // (count // shards), token]
            total[:] = fma(weights[token, choice, None], rows[token, choice], total)
    return tree(list(runs.to(rows.dtype) + 0.0))


def combine_backward(gradient: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Those of rows[tokens, k, width] and of the weights, where no choice is skipped."""
    wide = gradient.float()[:, None]
    return (wide * weights[..., None]).to(rows.dtype), row_sum(wide * rows.float())[..., 0]


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, shards: int = 1
) -> Tensor:
    """What `samebits.nn.Experts` gives for x[tokens, width]."""
    rows = x.new_zeros(*chosen.shape, down.shape[1])
    for expert in range(len(down)):
        tokens, choices = (chosen == expert).nonzero().unbind(1)
        rows[tokens, choices] = linear(silu_mul(linear(x[tokens], gate_up[expert])), down[expert])
    return combine(rows, chosen, weights, len(down), shards)
