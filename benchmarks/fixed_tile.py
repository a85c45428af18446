"""The baseline for today's batch-invariant kernels: a persistent Triton product with one tile shape
for every M, which is how they keep the order of the sum."""

import torch
import triton
import triton.language as tl

TILE = 128
DEPTH = 64
BAND = 8


@triton.jit(do_not_specialize=["m"])
def _product(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    down, across = tl.cdiv(m, TILE), tl.cdiv(n, TILE)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0)):
        top = tile // (BAND * across) * BAND
        height = tl.minimum(down - top, BAND)
        within = tile - top * across
        rows = ((top + within % height) * TILE + tl.arange(0, TILE)).to(tl.int64)
        columns = (within // height * TILE + tl.arange(0, TILE)).to(tl.int64)
        total = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, k, DEPTH):
            ks = first + tl.arange(0, DEPTH)
            a = tl.load(x + rows[:, None] * k + ks, (rows[:, None] < m) & (ks < k), 0.0)
            b = tl.load(w + columns * k + ks[:, None], (columns < n) & (ks[:, None] < k), 0.0)
            total = tl.dot(a, b, total)
        inside = (rows[:, None] < m) & (columns < n)
        tl.store(out + rows[:, None] * n + columns, total.to(out.dtype.element_ty), inside)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For contiguous x[M, K] and weight[N, K]."""
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    tiles = triton.cdiv(m, TILE) * triton.cdiv(n, TILE)
    blocks = min(tiles, torch.cuda.get_device_properties(x.device).multi_processor_count)
    _product[(blocks,)](x, weight, out, m, n, k, TILE, DEPTH, BAND, num_warps=8, num_stages=4)
    return out
