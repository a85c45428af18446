"""Softmaxes, norms and activations. In a backward pass, `gradient` is that of the result."""

import torch
from torch import Tensor

from ._numbers import _constant, _sigmoid, exp, fma, log, row_mean, row_sum, tanh

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "embedding_backward",
    "gelu_tanh_mul",
    "gelu_tanh_mul_backward",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "relu2",
    "relu2_backward",
    "rms_norm",
    "rms_norm_backward",
    "sigmoid_mul",
    "sigmoid_mul_backward",
    "silu_mul",
    "silu_mul_backward",
    "softcap",
    "softcap_backward",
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


def _standardized(x: Tensor, eps: float, centers: bool) -> tuple[Tensor, Tensor]:
    """In fp32, and what it has been multiplied by."""
    x = x.float() - row_mean(x) if centers else x.float()
    inverse = (row_mean(x * x) + torch.tensor([eps])).double().sqrt().float().reciprocal()
    return x * inverse, inverse


def _factors(weight: Tensor | None, zero_centered: bool) -> Tensor:
    if weight is None:
        return torch.ones(1)
    return weight.float() + 1 if zero_centered else weight.float()


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, zero_centered: bool = False
) -> Tensor:
    """Rounds before the weight, as Llama does, unless that is zero-centered, as Gemma's is."""
    y, factors = _standardized(x, eps, False)[0], _factors(weight, zero_centered)
    if zero_centered and weight is not None:
        return fma(y, factors, torch.zeros(1)).to(x.dtype)
    return (y.to(x.dtype).float() * factors).to(x.dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, zero_centered=zero_centered), total


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
) -> Tensor:
    y, factors = _standardized(x, eps, True)[0], _factors(weight, zero_centered)
    return fma(y, factors, torch.zeros(1) if bias is None else bias).to(x.dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return layer_norm(total, weight, bias, eps, zero_centered=zero_centered), total


def _norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    of_total: Tensor | None,
    zero_centered: bool,
    centers: bool,
) -> tuple[Tensor, Tensor]:
    (normalized, inverse), gradient = _standardized(x, eps, centers), gradient.float()
    weighted = gradient * _factors(weight, zero_centered)
    shifted = weighted - row_mean(weighted) if centers else weighted
    projected = fma(-normalized, row_mean(weighted * normalized), shifted)
    of_x = fma(projected, inverse, torch.zeros(1) if of_total is None else of_total)
    of_weight = row_sum((gradient * normalized).T)[:, 0]
    return of_x.to(x.dtype), of_weight.to((x if weight is None else weight).dtype)


def rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    of_total: Tensor | None = None,
    *,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """Those of x[M, N] and of the weight. For `add_rms_norm`, x is the total, which has a gradient
    of its own."""
    return _norm_backward(gradient, x, weight, eps, of_total, zero_centered, centers=False)


def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    of_total: Tensor | None = None,
    *,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `rms_norm_backward`. The bias's gradient is the tree of `gradient` over the rows."""
    return _norm_backward(gradient, x, weight, eps, of_total, zero_centered, centers=True)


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


def sigmoid_mul(x: Tensor) -> Tensor:
    """x is [gate | up]. Rounds before `up`, as transformers does."""
    gate, up = x.float().tensor_split(2, -1)
    return (_sigmoid(gate).to(x.dtype).float() * up).to(x.dtype)


def sigmoid_mul_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gradient, (gate, up) = gradient.float(), x.float().tensor_split(2, -1)
    s = _sigmoid(gate)
    return torch.cat([gradient * up * (s * (1 - s)), gradient * s], -1).to(x.dtype)


_GELU_LINEAR, _GELU_CUBIC = _constant("0x1.988454p-1"), _constant("0x1.2444f2p-5")


def _gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    """The tanh in GELU's formula, and GELU."""
    t = tanh(fma(_GELU_CUBIC, x * x, _GELU_LINEAR) * x)
    return t, fma(0.5 * x, t, 0.5 * x)


def gelu_tanh_mul(x: Tensor) -> Tensor:
    """x is [gate | up]. Rounds before `up`, as transformers does."""
    gate, up = x.float().tensor_split(2, -1)
    return (_gelu_tanh(gate)[1].to(x.dtype).float() * up).to(x.dtype)


def gelu_tanh_mul_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gradient, (gate, up) = gradient.float(), x.float().tensor_split(2, -1)
    near = gate.clamp(-8, 8)
    t, inner = _gelu_tanh(near)[0], fma(3 * _GELU_CUBIC, near * near, _GELU_LINEAR)
    slope = 0.5 * fma(near * inner, fma(-t, t, torch.ones(1)), 1 + t)
    return torch.cat([gradient * up * slope, gradient * _gelu_tanh(gate)[1]], -1).to(x.dtype)


def _tanh_over(x: Tensor, cap: float) -> Tensor:
    return tanh(x.float() * torch.tensor([cap], dtype=torch.float32).reciprocal())


def softcap(x: Tensor, cap: float) -> Tensor:
    return (torch.tensor([cap], dtype=torch.float32) * _tanh_over(x, cap)).to(x.dtype)


def softcap_backward(
    gradient: Tensor, x: Tensor, cap: float, dtype: torch.dtype | None = None
) -> Tensor:
    t = _tanh_over(x, cap)
    return (gradient.float() * fma(-t, t, torch.ones(1))).to(dtype or x.dtype)


def embedding_backward(gradient: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
    """The table's gradient. Each token's rows of gradient[M, N] are added in order, in fp32."""
    total = torch.zeros(vocabulary, gradient.shape[1])
    for token, row in zip(tokens.tolist(), gradient.float(), strict=True):
        total[token] += row
    return total.to(gradient.dtype)
