"""Attention and RoPE."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._numbers import _constant, _polynomial, fma, log, row_sum, tanh
from ._products import chain

__all__ = ["attention", "attention_and_lse", "attention_backward", "attention_weight", "rope"]

_EXP2 = "0x1.c2a222p+16 0x1.f00c54p+11 0x1.62f5fap+6 1"
_RATE_PER_SCALE = float.fromhex("0x1.71547652b82fep-7")  # log2(e) / 128
_RATE = torch.tensor([_RATE_PER_SCALE])  # of a scale of 1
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


class _Scores(NamedTuple):
    """With a cap, the softmax takes tanh(score * scale / cap), and the cap as its scale."""

    rate: Tensor
    scale_over_cap: Tensor | None

    @classmethod
    def of(cls, size: int, scale: float | None, softcap: float | None) -> "_Scores":
        scale = 1 / math.sqrt(size) if scale is None else scale
        if softcap is None or scale == 0:
            return cls(torch.tensor([scale * _RATE_PER_SCALE]), None)
        return cls(torch.tensor([softcap * _RATE_PER_SCALE]), torch.tensor([scale / softcap]))

    def __call__(self, q: Tensor, k: Tensor) -> Tensor:
        scores = chain(q, k)
        return scores if self.scale_over_cap is None else tanh(scores * self.scale_over_cap)


def attention_weight(score: Tensor, top: Tensor, rate: Tensor) -> Tensor:
    """2 ** (128 * rate * (score - top)) by a cubic: 1 at the top, and 0 from 2 ** -127 down."""
    return _power(score - top, rate, _BIAS)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    *,
    skipped: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Of queries q[M, D] that each see all of k[N, D] and v[N, D], and nothing else. Their row has
    `skipped` keys before those, and `sinks` has one for each query.

    An online softmax over the row's tiles of 128 keys starts afresh every 512, and those segments
    are merged in order. A result that is not finite is NaN, and a zero is +0.
    """
    return attention_and_lse(q, k, v, scale, skipped=skipped, softcap=softcap, sinks=sinks)[0]


def attention_and_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    *,
    skipped: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """That, and the logarithm of each query's softmax denominator, as [M, 1]."""
    nothing = torch.full((len(q), 1), -torch.inf)
    if len(k) == 0:
        return torch.zeros_like(q), nothing if sinks is None else sinks[:, None] + 0.0
    score, first = _Scores.of(q.shape[1], scale, softcap), skipped % 512
    rate, (k, v) = score.rate, (F.pad(x, (0, 0, first, 0)) for x in (k, v))
    total_top, totals = nothing, torch.zeros(len(q), q.shape[1] + 1)  # the weights' sum is last
    for segment in range(0, len(k), 512):
        top, sums, values = nothing, torch.zeros(len(q), 8), torch.zeros(q.shape)
        for tile in range(segment, min(segment + 512, len(k)), 128):
            scores = score(q, k[tile : tile + 128])
            scores[:, : max(first - tile, 0)] = -torch.inf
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
    of_keys, of_top = torch.ones(1), rate * _SCALE_PER_RATE
    if sinks is not None:
        scaled, of_top = total_top * of_top, torch.ones(1)
        total_top = torch.maximum(scaled, sinks[:, None])
        of_keys, of_sink = (attention_weight(s, total_top, _RATE) for s in (scaled, sinks[:, None]))
        sums = fma(sums, of_keys, of_sink)
    lse = fma(total_top, of_top, log(sums.where(sums > 0, torch.nan)))
    return fma(values, of_keys / sums, values * 0.0 + 0.0).to(q.dtype), lse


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
    *,
    window: int | None = None,
    dropped: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse_gradient: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Those of q[tokens, heads, D] and of the one head k[N, D], v[N, D] that they share, and if
    there are sinks[heads], each query's term of theirs. Token i sees the last `window` of the first
    seen[i] keys. The row had `dropped` keys before k's. `lse_gradient` is [tokens, heads].

    A query's gradient is one chain over its row's keys. A key's and a value's are each one chain
    over the queries: first the tokens that see further than any before them, and then the others
    that see any, each with its heads side by side. So padding does not move a real token within a
    chain.
    """
    (tokens, heads, size), score = q.shape, _Scores.of(q.shape[2], scale, softcap)
    of_scale = score.rate * _SCALE_PER_RATE
    of_scale = of_scale if score.scale_over_cap is None else of_scale * score.scale_over_cap
    factors = torch.cat([of_scale.expand(size), torch.ones(size)])
    of_lse = torch.zeros(tokens, heads) if lse_gradient is None else lse_gradient
    seeing = [i for i, count in enumerate(seen) if count > 0]
    order = sorted(seeing, key=lambda i: seen[i] <= max(seen[:i], default=0))
    of_q, of_sinks = torch.zeros_like(q), of_lse + 0.0
    queries, gradients = q.new_zeros(2, len(order), heads, size)
    weights, of_scores = q.new_zeros(2, len(order), heads, len(k))
    for place, i in enumerate(order):
        own = slice(0 if window is None else max(seen[i] - window, 0), seen[i])
        keys, values, skipped = k[own], v[own], dropped + own.start
        out, lse = attention_and_lse(
            q[i], keys, values, scale, skipped=skipped, softcap=softcap, sinks=sinks
        )
        mean = row_sum((gradient[i].float() * out.float()).where(q[i].isfinite(), torch.nan))
        mean = mean - of_lse[i, :, None]
        # A query that is not finite counts as zeros, or it would spoil keys that it does not see.
        queries[place], gradients[place] = (x[i].where(mean.isfinite(), 0) for x in (q, gradient))
        offset, scores = fma(lse, -_RATE, _BIAS), score(queries[place], keys)
        weights[place, :, own] = shares = _power(scores, score.rate, offset)
        if score.scale_over_cap is not None:
            shares = shares * fma(-scores, scores, torch.ones(1))
        of_scores[place, :, own] = shares * (chain(gradients[place], values) - mean)
        terms = (F.pad(x, (skipped % 16, 0)) for x in (of_scores[place, :, own], keys.T))
        of_q[i] = _rounded(q.dtype, chain(*terms), factors[:size])
        if sinks is not None:
            of_sinks[i] = (_power(sinks[:, None], _RATE, offset) * (0.0 - mean))[:, 0]
    pairs = (of_scores, queries), (weights, gradients)
    chains = torch.cat([chain(a.flatten(0, 1).T, b.flatten(0, 1).T) for a, b in pairs], 1)
    found = of_q, *_rounded(q.dtype, chains, factors).tensor_split(2, 1)
    return found if sinks is None else (*found, of_sinks)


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
