"""Matrix products."""

import numpy as np
import torch
from torch import Tensor

from ._numbers import E4M3, MIN_EXPONENT, fma, tree

__all__ = ["addmm", "chain", "fp8_linear", "linear"]


def _exponent(v: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    exponent: np.ndarray = np.maximum(np.frexp(v)[1] - 1, MIN_EXPONENT[dtype])
    return exponent


@np.errstate(all="ignore")
def chain(x: Tensor, w: Tensor, start: Tensor | None = None) -> Tensor:
    """start + x[M, K] @ w[N, K].T in fp32, as a Hopper tensor core walks K."""
    total = torch.zeros(len(x), len(w)) if start is None else start
    if x.dtype == torch.float32:
        for k in range(x.shape[1]):
            total = fma(x[:, k, None], w[:, k], total)
        return total + 0.0
    step, aligned_bits, kept_bits = (32, 13, 13) if x.dtype == E4M3 else (16, 25, 23)
    floor = -133
    xs, ws, acc = x.double().numpy(), w.double().numpy(), total.double().numpy()
    for k in range(0, x.shape[1], step):
        a, b = xs[:, None, k : k + step], ws[None, :, k : k + step]
        products = a * b
        # A product's exponent is the sum of its factors', not normalised. Zeros have no say.
        top = np.where(products == 0, floor, _exponent(a, x.dtype) + _exponent(b, x.dtype)).max(-1)
        top = np.maximum(top, np.where(acc == 0, floor, _exponent(acc, torch.float32)))
        unit = np.ldexp(1.0, top - aligned_bits)
        acc = (np.trunc(products / unit[..., None]).sum(-1) + np.trunc(acc / unit)) * unit
        unit = np.ldexp(1.0, _exponent(acc, torch.float32) - kept_bits)
        acc = np.trunc(acc / unit) * unit + 0.0  # toward zero, and a zero is always +0
        acc = np.where(np.abs(acc) >= 2.0**128, acc * np.inf, acc)
    return torch.from_numpy(acc).float()


def _slices(x: Tensor, w: Tensor, shards: int, unit: int = 1) -> list[slice]:
    k = x.shape[1]
    if k != w.shape[1] or shards < 1 or (shards > 1 and k % (shards * unit)):
        raise ValueError(f"K = {k} and {w.shape[1]} do not make {shards} shards in units of {unit}")
    return [slice(s * k // shards, (s + 1) * k // shards) for s in range(shards)]


def _join(partials: list[Tensor], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        partials[0] = partials[0] + bias.float()
    return tree([p.to(dtype) for p in partials])


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A chain for each of `shards` equal slices of K, joined by the tree; bias joins the first."""
    partials = [chain(x[:, k], w[:, k]) for k in _slices(x, w, shards)]
    return _join(partials, bias, out_dtype or x.dtype)


def fp8_linear(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    shards: int = 1,
    out_dtype: torch.dtype = torch.bfloat16,
    grouped: bool = False,
) -> Tensor:
    """Chains of 128 summed in fp32. Scales are 2-D, as `quantize` returns them, in any pairing.

    `grouped` says that either is a "group" or "block" scale: each chain is then scaled as it joins.
    """
    groups, partials = -(-x.shape[1] // 128), []
    sx, sw = (
        (s if len(s) in (1, len(t)) else s.repeat_interleave(128, 0)[: len(t)])
        for s, t in ((x_scale, x), (w_scale, w))
    )
    for shard in _slices(x, w, shards, 128 if grouped else 1):
        total = torch.zeros(len(x), len(w))
        for k in range(shard.start, shard.stop, 128):
            end = min(k + 128, shard.stop)
            part = chain(x[:, k:end], w[:, k:end])
            if grouped:
                a, b = (s.expand(-1, groups)[:, k // 128] for s in (sx, sw))
                total = fma(part, a[:, None] * b, total)
            else:
                total = total + part
        partials.append(total if grouped else total * (sx * sw.T))
    return _join(partials, bias, out_dtype)


def addmm(c: Tensor, x: Tensor, w: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta = 0 puts zeros in the place of c."""
    addend = c.float() * torch.tensor([beta]) if beta else torch.zeros(1)
    return fma(torch.tensor([alpha]).float(), chain(x, w), addend).to(x.dtype)
