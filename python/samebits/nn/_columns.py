"""The shards of a layer whose output features ranks divide, for its backward pass."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributed._group import Group
from ..ops._matmul import linear


@dataclasses.dataclass(frozen=True)
class Columns:
    """`widths` are those of the projections that one rank's layer joins, and each is divided among
    the rank's shards. If shards share a head of keys, each gets its own copy, as it would on a rank
    of its own. The result is then the `runs` of its features, and the widths count those."""

    shards: int
    widths: tuple[int, ...]
    runs: tuple[range, ...] | None = None

    def repeated(self, x: Tensor, dim: int) -> Tensor:
        if self.runs is None:
            return x
        return torch.cat([x.narrow(dim, run.start, len(run)) for run in self.runs], dim)


#: A layer's columns, the gradient of its result as [rows, features], and a [features, K] matrix.
Reading = tuple[Columns, Tensor, Tensor]


def over_ranks(x: Tensor, weight: Tensor, shards: int, group: Group | None) -> Tensor:
    """`linear` in fp32, of the ranks' slices of K."""
    run = linear if group is None else group.linear_all_reduce
    result: Tensor = run(x, weight, shards=shards, out_dtype=torch.float32)
    return result


def _by_shard(parts: list[Tensor], dim: int, shards: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    cut = [part.unflatten(dim, (shards, part.shape[dim] // shards)) for part in parts]
    return torch.cat(cut, dim + 1).flatten(dim, dim + 1)


def sum_over_features(readings: Sequence[Reading], group: Group | None) -> Tensor:
    """The sum of each gradient times its matrix, with the same bits on any number of ranks. A shard
    is one chain through its features of all the layers."""
    shards = readings[0][0].shards
    own = shards if group is None else shards // group.world_size
    gradients = [part for columns, x, _ in readings for part in x.split(list(columns.widths), 1)]
    matrices = [part for columns, _, x in readings for part in x.split(list(columns.widths), 0)]
    return over_ranks(_by_shard(gradients, 1, own), _by_shard(matrices, 0, own).mT, shards, group)
