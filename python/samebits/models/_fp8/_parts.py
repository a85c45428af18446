"""One rank's part of a quantized operand. It always has the bytes and the scales of the whole."""

import torch
from torch import Tensor

from ...distributed._group import Group
from ...nn._linear_base import LinearBase
from ...ops._quantize import quantize
from ...ops._quantized import SHARING, Quantized

BLOCK = 128
# The fast GEMM needs rows that are multiples of this many bytes apart.
_ROW_ALIGNMENT = 16


def divides_inputs(layer: LinearBase) -> bool:
    return layer.group is not None and layer._dim == 1


def has_whole_blocks(layer: LinearBase) -> bool:
    """Whether each run of 128 of this rank's rows is one block of the whole weight."""
    if layer._dim == 1:
        return True
    rows: Tensor = layer._own(torch.arange(layer.out_features, device="cpu"))
    ends_a_block = len(rows) % BLOCK == 0 or rows[-1] == layer.out_features - 1
    places = torch.arange(len(rows), device="cpu")
    firsts = rows[places - places % BLOCK] // BLOCK * BLOCK
    return bool(ends_a_block and torch.equal(rows, firsts + places % BLOCK))


def own_scheme(layer: LinearBase, scheme: str) -> str:
    """Where ranks cut a block, each row gets a copy of its scales. The GEMM has the same bits."""
    return "group" if scheme == "block" and not has_whole_blocks(layer) else scheme


def shares_scales(layer: LinearBase, scheme: str) -> bool:
    """Whether a scale of this rank's part depends on another rank's values."""
    if not layer._is_divided:
        return False
    if scheme == "block":
        return not has_whole_blocks(layer)
    return SHARING[scheme][layer._dim] is None


def own_scale(layer: LinearBase, whole: Tensor, scheme: str, own: str) -> Tensor:
    """From the whole weight's scales in `scheme`, those of this rank's part in the scheme `own`."""
    if own == "tensor":
        return whole
    rows, columns = SHARING[scheme]
    of_rows = whole.repeat_interleave(rows or layer.out_features, 0)[: layer.out_features]
    if layer._dim == 0 or columns is not None:
        of_rows = layer._own(of_rows)
    return of_rows[:: SHARING[own][0]].contiguous()


def own_weight(layer: LinearBase, whole: Quantized, own: str) -> Quantized:
    data = layer._own(whole.data.view(torch.uint8)).view(whole.data.dtype)
    return Quantized(data, own_scale(layer, whole.scale, whole.scheme, own), own)


def whole_weight(layer: LinearBase, own: Quantized, scheme: str) -> Quantized:
    """The inverse of `own_weight`. Every rank calls it."""
    scale = own.scale.float()
    for dim, shared in enumerate(SHARING[own.scheme]):
        size = own.shape[dim]
        scale = scale.repeat_interleave(shared or size, dim).narrow(dim, 0, size)
    rows, columns = (n or max(layer.in_features, layer.out_features) for n in SHARING[scheme])
    scale = layer._gathered_whole(scale)[::rows, ::columns].to(own.scale.dtype).contiguous()
    return Quantized(layer._gathered_whole(own.data.bfloat16()).to(own.data.dtype), scale, scheme)


def quantize_by_token(x: Tensor, group: Group) -> Quantized:
    """Of this rank's slice of each row. A scale follows only the row's largest magnitude, so the
    slice gets the whole row's once that is appended to it."""
    largest = group.all_gather(x.abs().amax(-1, keepdim=True)[None]).amax(0)
    longer = torch.cat([x, largest.expand(*x.shape[:-1], _ROW_ALIGNMENT)], -1)
    return quantize(longer, "token").narrow(-1, 0, x.shape[-1])
