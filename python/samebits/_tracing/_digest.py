"""64-bit digests of rows. Integer sums take any order, so they are the same on every device, and
the digests of ranks' parts add up to that of the whole."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import Tensor

# Temporaries are a few times the size of what they are made from. On the CPU, more at once would
# wake PyTorch's threads, which then spin while samebits' own need the cores.
_VALUES_ON_CPU, _VALUES_ON_GPU = 1 << 15, 1 << 26


@functools.lru_cache(64)
def _factors(count: int, plane: int, device: torch.device) -> Tensor:
    """Odd, so that a change to one word always shows. Stored traces depend on them."""
    draw = random.Random(plane)
    halves = [int(draw.random() * 2**32) for _ in range(2 * count)]  # the one method that is stable
    both = torch.tensor(halves, dtype=torch.int64, device="cpu").view(-1, 2)
    return (both[:, 0] << 32 | both[:, 1] | 1).to(device)


def _of_bytes(rows: Tensor, plane: int = 0) -> Tensor:
    is_plain = rows.is_contiguous() and rows.stride(1) == 1
    data = rows if is_plain else rows.clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint8)
    if data.shape[1] % 4 or data.storage_offset() % 4 or data.stride(0) % 4:
        data = F.pad(data, (0, 4 - data.shape[1] % 4))
    words = data.view(torch.int32)
    return (words * _factors(words.shape[1], plane, words.device)).sum(1)


def _of_values(rows: Tensor) -> Tensor:
    if rows.dtype not in (torch.float16, torch.float32):
        return _of_bytes(rows)
    halves = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    halves = halves.view(torch.int16)
    return _of_bytes(halves[:, 1::2]) + _of_bytes(halves[:, ::2], 1)


def of_rows(rows: Tensor) -> Tensor:
    """Of [rows, width]. Zeros add nothing, and widening to fp32 changes nothing."""
    step = max((_VALUES_ON_CPU if rows.is_cpu else _VALUES_ON_GPU) // max(rows.shape[1], 1), 1)
    return (
        _of_values(rows) if len(rows) <= step else torch.cat([*map(_of_values, rows.split(step))])
    )


def of_tensor(x: Tensor) -> Tensor:
    """One number, which its shape does not change."""
    flat, width = x.flatten(), 4096
    whole = len(flat) // width * width
    parts = [part for part in (flat[:whole].view(-1, width), flat[None, whole:]) if part.numel()]
    rows = torch.cat([*map(of_rows, parts), flat.new_zeros(1, dtype=torch.int64)])
    return _of_bytes(rows[None], 2)[0]
