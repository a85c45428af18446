"""The digests of one call of a model."""

import collections
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import version_of
from ..distributed._integers import gathered
from ..models._layout import OutputSlice
from ..nn._linear import RowParallelLinear
from . import _digest
from ._tokens import Tokens
from ._trace import ABSENT

Point = tuple[str, str]


def _in_whole(module: Any, side: str, rows: Tensor) -> Tensor | None:
    """A rank's part of each row among zeros, if the rows are divided."""
    if side == "output" and isinstance(module, OutputSlice):
        return module._term_of_whole(rows.T, 0.0).T
    if side == "input" and isinstance(module, RowParallelLinear):
        rank, ranks, width = module.group.rank, module.group.world_size, rows.shape[1]
        return F.pad(rows, (rank * width, (ranks - 1 - rank) * width))
    return None


class Step:
    def __init__(self, tokens: Tokens, group: Any, most_points: int) -> None:
        self.tokens, self._group, self._shape = tokens, group, tokens.ids.shape
        #: What `Tokens.finish` gives, once the decoder has returned.
        self.columns: Tensor | None = None
        #: Each point's place among the digests. Points that had one tensor share theirs.
        self.points: dict[Point, int] = {}
        self.dtypes: dict[Point, torch.dtype] = {}
        self._digests = tokens.ids.new_empty(most_points, tokens.ids.numel(), dtype=torch.int64)
        self._device, self._count = self._digests.device, 0
        self._divided: list[int] = []
        self._of_head: dict[str, Tensor] = {}
        # The last few tensors, their versions and their places.
        self._recent: collections.deque[tuple[Tensor, int, int]] = collections.deque(maxlen=4)

    def _rows_of(self, x: Tensor) -> Tensor | None:
        """A row for each of the call's places, if x has such."""
        (batch, count), shape = self._shape, x.shape
        if len(shape) == 3 and shape[0] == batch and shape[1] == count and x.is_contiguous():
            return x
        if x.dim() == 4 and shape[2] == count and (shape[1] != count or x.stride(2) > x.stride(1)):
            x = x.transpose(1, 2)  # from [batch, heads, tokens, size]
        fits = (
            x.shape[:2] == self._shape if x.dim() > 2 else x.dim() == 2 and len(x) == batch * count
        )
        return x.reshape(batch * count, -1) if fits else None

    def add(self, point: Point, module: Any, x: Tensor, is_head: bool = False) -> None:
        """The head may have been given only some of the tokens. A short call on a GPU waits for
        the host, and spends much of a trace's time here."""
        if point in self.dtypes:
            return
        for earlier, version, index in () if is_head else self._recent:
            if earlier is x and version == version_of(x):
                self.points[point], self.dtypes[point] = index, x.dtype
                return
        values = x.detach() if x.requires_grad else x
        rows = values.flatten(0, -2) if is_head else self._rows_of(values)
        if rows is None or rows.numel() == 0:
            return
        self.dtypes[point] = x.dtype
        whole = None if self._group is None else _in_whole(module, point[1], rows.flatten(0, -2))
        if whole is not None:
            rows = whole
        if is_head:
            ranks = None if whole is None else self._group
            self._of_head[point[1]] = gathered(ranks, _digest.of_rows(rows)).sum(0)
            return
        index = self.points[point] = self._count
        self._count += 1
        if rows.device == self._device:
            _digest.write(self._digests, index, rows)
        else:
            self._digests[index] = _digest.of_rows(rows)
        if whole is not None:
            self._divided.append(index)
        if not x.is_inference():  # which could change without a sign
            self._recent.appendleft((x, version_of(x), index))

    def finish(self, last: str, head: str | None) -> Tensor:
        """The rows that `points` refer to, with a digest for each real token, and a last of ABSENT.
        The head's rows are found by their inputs, which `last` gave."""
        assert self.columns is not None
        table, places = self._digests[: self._count].to("cpu", copy=True), self.columns[0]
        if self._divided:
            table[self._divided] = gathered(self._group, table[self._divided]).sum(0)
        rows = [table[:, places]]
        if head is not None and len(self._of_head) == 2 and (last, "output") in self.points:
            inputs, outputs = (self._of_head[side].tolist() for side in ("input", "output"))
            by_input = dict(zip(inputs, outputs, strict=True))
            hidden = rows[0][self.points[last, "output"]].tolist()
            self.points[head, "output"] = self._count
            rows.append(places.new_tensor([[by_input.get(own, ABSENT) for own in hidden]]))
        return torch.cat([*rows, torch.full_like(places[None], ABSENT)])
