"""Inputs of the gated delta rule, and the rule in float64."""

import itertools

import torch
import torch.nn.functional as F
from support import values


def delta_inputs(
    tokens, heads=(1, 2), sizes=(16, 40), dtype=torch.bfloat16, kind="ordinary", seed=0
):
    """q, k, v, decay and beta, with no batch. Without gates, they need `normalize`."""
    shapes = *[(heads[0], sizes[0])] * 2, (heads[1], sizes[1]), (heads[1],), (heads[1],)
    q, k, v, decay, beta = (
        values((tokens, *shape), dtype, kind, (seed + i) % 2**32) for i, shape in enumerate(shapes)
    )
    return q, k, v, -decay.abs() / 8, beta.float().sigmoid().to(dtype)


def offsets_of(lengths, device="cpu", first=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), device=device)


def in_float64(q, k, v, decay, beta, state, a_log=None, dt_bias=None):
    """Of one sequence, with the L2 norms."""
    q, k, v, decay, beta, state = (x.double() for x in (q, k, v, decay, beta, state))
    if a_log is not None:
        decay, beta = -a_log.double().exp() * F.softplus(decay + dt_bias.double()), beta.sigmoid()
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    results = []
    for own_q, own_k, own_v, factor, strength in zip(q, k, v, decay.exp(), beta, strict=True):
        state = state * factor[:, None, None]
        state = state + own_k.mT * (strength[:, None, None] * (own_v[:, None] - own_k @ state))
        results.append(own_q @ state)
    return torch.stack(results)[:, :, 0] * q.shape[-1] ** -0.5, state
