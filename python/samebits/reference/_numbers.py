"""What every operation is made of: the tree, the FMA, exp, log and tanh."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "E4M3",
    "MIN_EXPONENT",
    "bits",
    "exp",
    "fma",
    "log",
    "row_mean",
    "row_sum",
    "tanh",
    "tree",
]

E4M3 = torch.float8_e4m3fn
MIN_EXPONENT = {torch.bfloat16: -126, torch.float16: -14, E4M3: -6, torch.float32: -126}


def bits(t: Tensor) -> Tensor:
    """Bit patterns, with NaN as the one pattern that samebits computes: all ones but the sign.

    For this module's results only. On a kernel's result it would hide a wrong NaN.
    """
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[t.element_size()]
    return t.contiguous().view(integer).masked_fill(t.float().isnan(), torch.iinfo(integer).max)


def tree(parts: Sequence[Tensor]) -> Tensor:
    """Adds neighbours level by level, rounding each sum to the dtype; an odd last part moves up."""
    while len(parts) > 1:
        pairs = [parts[i] + parts[i + 1] for i in range(0, len(parts) - 1, 2)]
        parts = [*pairs, *parts[2 * len(pairs) :]]
    return parts[0]


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """fp32 a * b + c with one rounding (float64 rounded to odd, then to fp32)."""
    p, c = a.double() * b.double(), c.double()
    s = p + c
    lost = (p - (s - (s - p))) + (c - (s - p))
    nudge = s.isfinite() & (lost != 0) & (s.view(torch.int64) % 2 == 0)
    return torch.where(nudge, torch.nextafter(s, lost * torch.inf), s).float()


def _constant(value: str) -> Tensor:
    return torch.tensor([float.fromhex(value)])


def _polynomial(x: Tensor, coefficients: str) -> Tensor:
    """Horner's rule, from the highest power down."""
    total, *rest = map(_constant, coefficients.split())
    for coefficient in rest:
        total = fma(total, x, coefficient)
    return total


_LN2_HIGH, _LN2_LOW = _constant("0x1.62e43p-1"), _constant("-0x1.05c61p-29")
_EXP = "0x1.6a4e9p-10 0x1.12397ep-7 0x1.5558aep-5 0x1.555492p-3 0x1.fffffcp-2 1 1"
_LOG = """-0x1.383ebcp-4 0x1.087e6p-3 -0x1.0f4f0ep-3 0x1.226b2ap-3 -0x1.542402p-3 0x1.99a428p-3
-0x1.000438p-2 0x1.55555p-2 -0x1.fffff8p-2"""
_TANH_ABOVE = "0x1.f2f2aap-27 0x1.677dap-16 0x1.d099p-9 0x1.12e298p-3 1"
_TANH_BELOW = "0x1.bab9e4p-21 0x1.60f9aep-12 0x1.ab03aep-6 0x1.dec69ep-2 1"


def exp(x: Tensor) -> Tensor:
    """2^n * exp(r) in fp32, where n is the integer nearest to x / ln 2. Scaling rounds once."""
    x, rounder = x.float().clamp(-104, 89), _constant("0x1.8p23")
    n = fma(x, _constant("0x1.715476p0"), rounder) - rounder
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    scaled = np.ldexp(_polynomial(r, _EXP).double().numpy(), n.nan_to_num().int().numpy())
    return torch.from_numpy(scaled).float()


def _sigmoid(x: Tensor) -> Tensor:
    return (1 + exp(-x)).reciprocal()


def log(x: Tensor) -> Tensor:
    """n * ln 2 + log(1 + f) in fp32, where 1 + f is within a factor of sqrt(2) of 1."""
    x = x.float()
    mantissa, n = torch.frexp(x)
    low = mantissa < _constant("0x1.6a09e6p-1")
    f, n = torch.where(low, 2 * mantissa, mantissa) - 1, n.float() - low.float()
    y = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(f * f, _polynomial(f, _LOG), f)))
    return torch.where((x > 0) & x.isfinite(), y, x.log())  # the others are infinite or NaN


def tanh(x: Tensor) -> Tensor:
    """A ratio of polynomials in fp32, divided by Newton's steps. It is 1 from about 8.03 up."""
    limit = float.fromhex("0x1.00ea7ep+3")
    x = x.float().clamp(-limit, limit)
    p, q = _polynomial(x * x, _TANH_ABOVE) * x, _polynomial(x * x, _TANH_BELOW)
    guess = (0x7EF311C7 - q.view(torch.int32)).view(torch.float32)
    error = fma(-q, guess, torch.ones(1))
    inverse = fma(guess, fma(error, error, error), guess)
    quotient = p * inverse
    return fma(fma(-q, quotient, p), inverse, quotient)


def row_sum(x: Tensor) -> Tensor:
    """The tree over the last dimension, in fp32. A zero is +0, so zero padding is harmless."""
    x = F.pad(x.float(), (0, int(x.shape[-1] == 0)))
    while x.shape[-1] > 1:
        x = F.pad(x, (0, x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x + 0.0


def row_mean(x: Tensor) -> Tensor:
    return row_sum(x) / torch.tensor([float(x.shape[-1])])
