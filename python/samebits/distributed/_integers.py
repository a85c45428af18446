"""Collectives of 64-bit integers, which add up the same in any order. No group means one rank."""

import torch
from torch import Tensor

from ..ops._library import call
from ._checks import check_tensor
from ._collective_ops import ALL_GATHER, REDUCE_SCATTER
from ._group import Group


def gathered(group: Group | None, x: Tensor) -> Tensor:
    """Every rank's x of any type, stacked."""
    if group is None:
        return x[None]
    own = x.to(group.device).contiguous().view(-1).view(torch.uint8)
    everyone: Tensor = call(ALL_GATHER, own, group._number, group.world_size)
    return everyone.view(x.dtype).view(group.world_size, *x.shape).to(x.device)


def own_sum(group: Group | None, x: Tensor) -> Tensor:
    """This rank's slice of the flattened sum, once that is padded with zeros to equal slices."""
    if group is None:
        return x.reshape(-1)
    check_tensor(group, "Gradients", "a gradient", x, dtypes=(torch.int64,))
    result: Tensor = call(REDUCE_SCATTER, x.reshape(-1), group._number, group.world_size, False)
    return result


def joined(group: Group | None, own: Tensor, shape: torch.Size) -> Tensor:
    """The whole, of every rank's such slice."""
    return gathered(group, own).view(-1)[: shape.numel()].view(shape)


def whole_sum(group: Group | None, x: Tensor) -> Tensor:
    return joined(group, own_sum(group, x), x.shape)
