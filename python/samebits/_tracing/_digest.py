"""64-bit digests of rows. Integer sums take any order, so they are the same on every device, and
the digests of ranks' parts add up to that of the whole."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._exact_sums import ROW_CHECKSUMS
from ..ops._library import FLOATS


@functools.lru_cache(64)
def _factors(width: int, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """They are odd, so that a change to one word always shows. Stored traces depend on them."""
    count, seeds = (width + 1) // 2, [seed] if dtype == torch.bfloat16 else [seed, seed + 1]
    draws = [random.Random(own).random for own in seeds]  # the one method that is stable
    halves = [int(draw() * 2**32) for draw in draws for _ in range(2 * count)]
    both = torch.tensor(halves, dtype=torch.int64, device="cpu").view(len(seeds), count, 2)
    return (both[..., 0] << 32 | both[..., 1] | 1).to(device)


def write(table: Tensor, place: int, rows: Tensor, seed: int = 0) -> None:
    """Makes `table[place]` those of [rows, width], or of a contiguous [batch, tokens, width]. Zeros
    add nothing, and widening to fp32 changes nothing."""
    if rows.dtype not in FLOATS:  # its bytes count as bf16
        data = rows.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        data = data.view(-1, rows.shape[-1] * rows.dtype.itemsize)
        rows = F.pad(data, (0, data.shape[1] % 2)).view(torch.bfloat16)
    ROW_CHECKSUMS(table, place, rows, _factors(rows.shape[-1], rows.dtype, rows.device, seed))


def of_rows(rows: Tensor, seed: int = 0) -> Tensor:
    table = rows.new_empty(1, rows.shape[:-1].numel(), dtype=torch.int64)
    write(table, 0, rows, seed)
    return table[0]


def of_tensor(x: Tensor) -> Tensor:
    """One number, which its shape does not change."""
    flat, width = x.flatten(), 4096
    whole = len(flat) // width * width
    parts = [part for part in (flat[:whole].view(-1, width), flat[None, whole:]) if part.numel()]
    rows = torch.cat([*map(of_rows, parts), flat.new_zeros(1, dtype=torch.int64)])
    return of_rows(rows[None], seed=2)[0]
