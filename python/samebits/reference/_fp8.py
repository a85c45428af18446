"""Quantizing to FP8, and widening again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._numbers import E4M3

__all__ = ["dequantize", "dequantize_mxfp8", "from_e8m0", "quantize", "to_e4m3"]

_E4M3_MAX = 448.0
# The rows and columns that share a scale; None is all of them.
_SCALE_TILE = {
    "tensor": (None, None),
    "token": (1, None),
    "group": (1, 128),
    "block": (128, 128),
    "mxfp8": (1, 32),
}


def _spread(scale: Tensor, tile: Sequence[int], shape: Sequence[int]) -> Tensor:
    return scale.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]


def to_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() * scale.float().reciprocal()).clamp(-_E4M3_MAX, _E4M3_MAX).to(E4M3)


def from_e8m0(byte: Tensor) -> Tensor:
    return (byte.double() - 127).exp2().float().masked_fill(byte == 255, torch.nan)


def quantize(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """(data, scale) of x[M, K], with one scale for each tile: fp32, or E8M0 bytes for "mxfp8"."""
    tiles = _SCALE_TILE[scheme]
    rows, columns = (tile or max(size, 1) for tile, size in zip(tiles, x.shape, strict=True))
    down, across = (
        -(-size // tile) if tile else 1 for tile, size in zip(tiles, x.shape, strict=True)
    )
    padded = torch.zeros(down * rows, across * columns)
    padded[: x.shape[0], : x.shape[1]] = x.float().abs()
    amax = padded.view(down, rows, across, columns).amax((1, 3))
    scale = amax / torch.full_like(amax, _E4M3_MAX)
    if scheme == "mxfp8":  # the next power of two
        byte = scale.double().log2().ceil().clamp(-127, 127) + 127
        stored = byte.where(scale.isfinite(), 255).to(torch.uint8)
        scale = from_e8m0(stored)
    else:
        stored = scale = scale.clamp(min=1e-8)
    return to_e4m3(x, _spread(scale, (rows, columns), x.shape)), stored


def dequantize_mxfp8(data: Tensor, scale: Tensor) -> Tensor:
    """An MXFP8 product is `linear` of its operands widened so. A finite value stays finite."""
    largest = torch.finfo(torch.bfloat16).max
    wide = data.float() * _spread(from_e8m0(scale), (1, 32), data.shape)
    return wide.clamp(-largest, largest).bfloat16()


def dequantize(data: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype) -> Tensor:
    tile = [n or max(size, 1) for n, size in zip(_SCALE_TILE[scheme], data.shape, strict=True)]
    if scheme != "mxfp8":
        return (data.float() * _spread(scale, tile, data.shape)).to(dtype)
    wide = data.float() * _spread(from_e8m0(scale), tile, data.shape)
    return wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
