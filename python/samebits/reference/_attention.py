"""Attention and RoPE."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._numbers import _constant, _polynomial, fma, log, row_sum
from ._products import chain

__all__ = ["attention", "attention_and_lse", "attention_backward", "attention_weight", "rope"]

_EXP2 = "0x1.c2a222p+16 0x1.f00c54p+11 0x1.62f5fap+6 1"
_RATE_PER_SCALE = float.fromhex("0x1.71547652b82fep-7")  # log2(e) / 128
_SCALE_PER_RATE, _BIAS = _constant("0x1.62e43p+6"), torch.tensor([127 / 128])
_SINE = "-0x1.2d93p-8 0x1.465e92p-4 -0x1.4abbbap-1 0x1.921fb6p0"
_COSINE = "0x1.d9f7bap-11 -0x1.55c664p-6 0x1.03c1dep-2 -0x1.3bd3ccp0 1"


def _power(x: Tensor, rate: Tensor, offset: Tensor) -> Tensor:
    """2 ** (128 * (x * rate + offset) - 127) by a cubic, and at most 2."""
    biased = fma(x, rate, offset)
    biased = biased.where(biased > 0, 0).clamp(max=1)  # a NaN too
    whole = (biased * 128).round()
    p = _polynomial(biased - whole / 128, _EXP2)
    return (p.view(torch.int32) + ((whole.int() - 127) << 23)).view(torch.float32)


def _rate(q: Tensor, scale: float | None) -> Tensor:
    scale = 1 / math.sqrt(q.shape[1]) if scale is None else scale
    return torch.tensor([scale * _RATE_PER_SCALE])


def attention_weight(score: Tensor, top: Tensor, rate: Tensor) -> Tensor:
    """2 ** (128 * rate * (score - top)) by a cubic: 1 at the top, and 0 from 2 ** -127 down."""
    return _power(score - top, rate, _BIAS)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Of queries q[M, D] that each see all of k[N, D] and v[N, D], and nothing else.

    An online softmax over tiles of 128 keys starts afresh every 512, and those segments are merged
    in order. A result that is not finite is NaN, and a zero is +0.
    """
    return attention_and_lse(q, k, v, scale)[0]


def attention_and_lse(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """That, and the logarithm of each query's sum of exp(scale * score), as [M, 1]."""
    if len(k) == 0:
        return torch.zeros_like(q), torch.full((len(q), 1), -torch.inf)
    rate = _rate(q, scale)
    nothing = torch.full((len(q), 1), -torch.inf)
    total_top, totals = nothing, torch.zeros(len(q), q.shape[1] + 1)  # the weights' sum is last
    for segment in range(0, len(k), 512):
        top, sums, values = nothing, torch.zeros(len(q), 8), torch.zeros(q.shape)
        for tile in range(segment, min(segment + 512, len(k)), 128):
            scores = chain(q, k[tile : tile + 128])
            before, top = top, torch.maximum(top, scores.amax(1, keepdim=True))
            rescale, weights = (attention_weight(s, top, rate) for s in (before, scores))
            sums = sums * rescale
            for eight in F.pad(weights, (0, -weights.shape[1] % 8)).split(8, 1):
                sums = sums + eight
            values = chain(weights.to(v.dtype), v[tile : tile + 128].T, values * rescale)
        before, total_top = total_top, torch.maximum(total_top, top)
        of_totals, of_segment = (attention_weight(t, total_top, rate) for t in (before, top))
        totals = fma(torch.cat([values, row_sum(sums)], 1), of_segment, totals * of_totals)
    values, sums = totals[:, :-1], totals[:, -1:]
    lse = fma(total_top, rate * _SCALE_PER_RATE, log(sums.where(sums > 0, torch.nan)))
    return fma(values, sums.reciprocal(), values * 0.0 + 0.0).to(q.dtype), lse


def _rounded(dtype: torch.dtype, chains: Tensor, factors: Tensor) -> Tensor:
    """If any of a row's chains is not finite, all its gradients are NaN. A zero is +0."""
    return fma(chains, factors, (chains * 0.0).sum(1, keepdim=True) + 0.0).to(dtype) + 0.0


def attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Sequence[int],
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of q[tokens, heads, D] and of the one head k[N, D], v[N, D] that they share. Token i
    sees the first seen[i] keys.

    A query's gradient is one chain over its keys. A key's and a value's are each one chain over the
    queries: first the tokens that see more than any before them, and then the others that see any,
    each with its heads side by side. So padding does not move a real token within a chain.
    """
    rate, (_, heads, size) = _rate(q[0], scale), q.shape
    factors = torch.cat([(rate * _SCALE_PER_RATE).expand(size), torch.ones(size)])
    seeing = [i for i, count in enumerate(seen) if count > 0]
    order = sorted(seeing, key=lambda i: seen[i] <= max(seen[:i], default=0))
    of_q = torch.zeros_like(q)
    queries, gradients = q.new_zeros(2, len(order), heads, size)
    weights, of_scores = q.new_zeros(2, len(order), heads, len(k))
    for place, i in enumerate(order):
        keys, values = k[: seen[i]], v[: seen[i]]
        out, lse = attention_and_lse(q[i], keys, values, scale)
        mean = row_sum((gradient[i].float() * out.float()).where(q[i].isfinite(), torch.nan))
        # A query that is not finite counts as zeros, or it would spoil keys that it does not see.
        queries[place], gradients[place] = (x[i].where(mean.isfinite(), 0) for x in (q, gradient))
        offset = fma(lse, torch.tensor([-_RATE_PER_SCALE]), _BIAS)
        own = _power(chain(queries[place], keys), rate, offset)
        weights[place, :, : seen[i]] = own
        of_scores[place, :, : seen[i]] = own * (chain(gradients[place], values) - mean)
        of_q[i] = _rounded(q.dtype, chain(of_scores[place, :, : seen[i]], keys.T), factors[:size])
    pairs = (of_scores, queries), (weights, gradients)
    chains = torch.cat([chain(a.flatten(0, 1).T, b.flatten(0, 1).T) for a, b in pairs], 1)
    of_k, of_v = _rounded(q.dtype, chains, factors).tensor_split(2, 1)
    return of_q, of_k, of_v


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float = 1.0) -> Tensor:
    """Turns the halves of x[..., heads, dim] by positions[...] * frequencies[dim / 2] radians."""
    per_position = frequencies.double() * float.fromhex("0x1.45f306dc9c883p-1")  # 2 / pi
    quarters = positions.double()[..., None, None] * per_position
    quadrant = quarters.round().long()
    rest = (quarters - quadrant).float()
    sine, cosine = _polynomial(rest * rest, _SINE) * rest, _polynomial(rest * rest, _COSINE)
    odd = quadrant % 2 == 1
    signed = torch.where(quadrant % 4 < 2, factor, -factor)
    cosine, sine = (-sine).where(odd, cosine) * signed, cosine.where(odd, sine) * signed
    a, b = x.float().tensor_split(2, -1)
    return torch.cat([fma(a, cosine, -(b * sine)), fma(b, cosine, a * sine)], -1).to(x.dtype)
