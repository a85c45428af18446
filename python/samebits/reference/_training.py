"""Exact sums of gradients, their norm, and AdamW."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

__all__ = ["adamw", "exact_sum", "gradient_norm"]


def exact_sum(terms: Iterable[Tensor], unit: float = 2.0**-44) -> Tensor:
    """Of fp32 terms that have one shape, in fp32. Each is first rounded to whole units."""
    units = torch.stack(list(terms)).double() / unit
    if not (units.abs() < 2.0**56).all():
        return torch.full(units.shape[1:], torch.nan)
    total = units.round().long().sum(0)
    return (total.float() * unit).where((total > -(2**62)) & (total < 2**62), torch.nan)


def gradient_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Squares in fp32, of the values over the largest one's power of two, added as integers."""
    values = torch.cat([x.float().flatten() for x in gradients])
    if not (largest := values.abs().max()).isfinite():
        return largest
    exponent = min(max(math.frexp(largest)[1] - 1, -126), 126)
    scaled = values * torch.tensor(2.0**-exponent)
    units = ((scaled * scaled).double() * 2.0**58).round().long()
    low, middle, high = (float((units >> shift & (1 << 21) - 1).sum()) for shift in (0, 21, 42))
    total = (high * 2.0**21 + middle) * 2.0**21 + low
    return torch.tensor(math.sqrt(total) * 2.0 ** (exponent - 29), dtype=torch.float64).float()


def _power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        result, base, exponent = (
            result * base if exponent % 2 else result,
            base * base,
            exponent // 2,
        )
    return result


@np.errstate(all="ignore")
def adamw(
    weight: Tensor,
    gradients: Iterable[Tensor],
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Tensor:
    """The fp32 master after a step with each gradient."""
    single, (beta1, beta2) = np.float32, betas
    master = weight.float().numpy()
    mean = square = divisor = np.zeros_like(master)
    for step, given in enumerate(gradients, 1):
        gradient = given.float().numpy() * single(-1 if maximize else 1)
        mean = mean + single(1 - beta1) * (gradient - mean)
        square = single(beta2) * square + single(1 - beta2) * gradient * gradient
        divisor = np.where(divisor > square, divisor, square) if amsgrad else square
        root = np.sqrt(divisor) * single(1 / math.sqrt(1 - _power(beta2, step))) + single(eps)
        size = single(lr / (1 - _power(beta1, step)))
        master = master * single(1 - lr * weight_decay) - size * (mean / root)
    return torch.from_numpy(np.asarray(master))
