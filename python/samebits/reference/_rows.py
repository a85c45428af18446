"""Softmaxes, norms and activations. In a backward pass, `gradient` is that of the result."""

import torch
from torch import Tensor

from ._numbers import exp, fma, log, row_mean, row_sum

__all__ = [
    "add_rms_norm",
    "embedding_backward",
    "log_softmax",
    "log_softmax_backward",
    "relu2",
    "relu2_backward",
    "rms_norm",
    "rms_norm_backward",
    "silu_mul",
    "silu_mul_backward",
    "softmax",
    "softmax_backward",
]


def softmax(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Over the last dimension, from its exact maximum, with no running rescale."""
    e = exp(x.float() - x.float().amax(-1, keepdim=True))
    return (e * row_sum(e).reciprocal()).to(dtype or x.dtype)


def softmax_backward(gradient: Tensor, y: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """From the rounded result y. `dtype` is x's."""
    gradient, wide = gradient.float(), y.float()
    return (wide * (gradient - row_sum(gradient * wide))).to(dtype or y.dtype)


def log_softmax(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    return (shifted - log(row_sum(exp(shifted)))).to(dtype or x.dtype)


def log_softmax_backward(gradient: Tensor, y: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return fma(-exp(y), row_sum(gradient), gradient).to(dtype or y.dtype)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    root = (row_mean(x.float() * x.float()) + torch.tensor([eps])).double().sqrt().float()
    return root.reciprocal()


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Rounds before the weight, as transformers does."""
    y = (x.float() * _inverse_rms(x, eps)).to(x.dtype)
    return y if weight is None else (y.float() * weight.float()).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    of_total: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Those of x[M, N] and of the weight. For `add_rms_norm`, x is the total, which has a gradient
    of its own."""
    inverse, gradient = _inverse_rms(x, eps), gradient.float()
    normalized = x.float() * inverse
    weighted = gradient if weight is None else gradient * weight.float()
    projected = fma(-normalized, row_mean(weighted * normalized), weighted)
    of_x = fma(projected, inverse, torch.zeros(1) if of_total is None else of_total)
    of_weight = row_sum((gradient * normalized).T)[:, 0]
    return of_x.to(x.dtype), of_weight.to((x if weight is None else weight).dtype)


def relu2(x: Tensor) -> Tensor:
    return x.float().relu().square().to(x.dtype)


def relu2_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return (gradient.float() * (2 * x.float()).masked_fill(x < 0, 0)).to(x.dtype)


def silu_mul(x: Tensor) -> Tensor:
    """x is [gate | up]. Rounds before `up`, as transformers does."""
    gate, up = x.float().tensor_split(2, -1)
    return ((gate / (1 + exp(-gate))).to(x.dtype).float() * up).to(x.dtype)


def silu_mul_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gradient, (gate, up) = gradient.float(), x.float().tensor_split(2, -1)
    divisor = 1 + exp(-gate)
    sigmoid = divisor.reciprocal()
    slope = sigmoid * fma(gate, 1 - sigmoid, torch.ones(1))
    return torch.cat([gradient * up * slope, gradient * (gate / divisor)], -1).to(x.dtype)


def embedding_backward(gradient: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
    """The table's gradient. Each token's rows of gradient[M, N] are added in order, in fp32."""
    total = torch.zeros(vocabulary, gradient.shape[1])
    for token, row in zip(tokens.tolist(), gradient.float(), strict=True):
        total[token] += row
    return total.to(gradient.dtype)
