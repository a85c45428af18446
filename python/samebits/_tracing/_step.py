"""The digests of one call of a model."""

import collections
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import version_of
from ..models._layout import OutputSlice
from ..nn._linear import RowParallelLinear
from . import _digest
from ._tokens import Tokens
from ._trace import ABSENT

Point = tuple[str, str]

# Smaller tensors cost more to launch kernels for than to copy, so they wait and go together.
_LEAST_ON_CPU, _LEAST_ON_GPU = 1 << 14, 1 << 20


def _in_whole(module: Any, side: str, rows: Tensor) -> Tensor | None:
    """A rank's part of each row among zeros, if the rows are divided."""
    if side == "output" and isinstance(module, OutputSlice):
        return module._term_of_whole(rows.T, 0.0).T
    if side == "input" and isinstance(module, RowParallelLinear):
        rank, ranks, width = module.group.rank, module.group.world_size, rows.shape[1]
        return F.pad(rows, (rank * width, (ranks - 1 - rank) * width))
    return None


class Step:
    def __init__(self, tokens: Tokens, group: Any) -> None:
        self.tokens, self._group, self._shape = tokens, group, tokens.ids.shape
        #: What `Tokens.finish` gives, once the decoder has returned.
        self.columns: Tensor | None = None
        #: Each point's place among the digests. Points that had one tensor share theirs.
        self.points: dict[Point, int] = {}
        self.dtypes: dict[Point, torch.dtype] = {}
        self._digests: list[Tensor] = []
        self._waiting: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
        self._divided: list[int] = []
        # The last few tensors, their versions and their places.
        self._recent: collections.deque[tuple[Tensor, int, int]] = collections.deque(maxlen=4)

    def _rows_of(self, x: Tensor) -> Tensor | None:
        """A row for each of the call's places, if x has such."""
        batch, count = self._shape
        if (
            x.dim() == 4
            and x.shape[2] == count
            and (x.shape[1] != count or x.stride(2) > x.stride(1))
        ):
            x = x.transpose(1, 2)  # from [batch, heads, tokens, size]
        fits = (
            x.shape[:2] == self._shape if x.dim() > 2 else x.dim() == 2 and len(x) == batch * count
        )
        return x.reshape(batch * count, -1) if fits else None

    def add(self, point: Point, module: Any, x: Tensor, is_head: bool = False) -> None:
        """The head may have been given only some of the tokens."""
        if point in self.points:
            return
        self.dtypes[point] = x.dtype
        for earlier, version, index in self._recent:
            if earlier is x and version == version_of(x):
                self.points[point] = index
                return
        rows = x.detach().flatten(0, -2) if is_head else self._rows_of(x.detach())
        if rows is None or rows.numel() == 0:
            return
        index = self.points[point] = len(self._digests)
        if not x.is_inference():  # which could change without a sign
            self._recent.append((x, version_of(x), index))
        if self._group is not None and (whole := _in_whole(module, point[1], rows)) is not None:
            rows = whole
            self._divided.append(index)
        if rows.numel() >= (_LEAST_ON_CPU if rows.is_cpu else _LEAST_ON_GPU):
            self._digests.append(_digest.of_rows(rows))
        else:
            self._digests.append(rows.clone())
            self._waiting[rows.shape, rows.dtype, rows.device].append(index)

    def _all_digests(self) -> list[Tensor]:
        digests = self._digests
        for (shape, *_), indices in self._waiting.items():
            together = _digest.of_rows(torch.cat([digests[i] for i in indices]))
            for index, own in zip(indices, together.split(shape[0]), strict=True):
                digests[index] = own
        for device in {own.device for own in digests}:  # each is waited for once
            indices = [i for i, own in enumerate(digests) if own.device == device]
            parts = [digests[i] for i in indices]
            moved = torch.cat(parts).cpu().split([own.shape[0] for own in parts])
            for index, own in zip(indices, moved, strict=True):
                digests[index] = own
        if self._divided:
            terms = torch.stack([digests[i] for i in self._divided]).to(self._group.device)
            ranks = self._group.all_gather(terms.view(torch.uint8)[None]).view(torch.int64)
            for index, whole in zip(self._divided, ranks.sum(0).cpu(), strict=True):
                digests[index] = whole
        return digests

    def finish(self, last: str, head: str | None) -> dict[Point, Tensor]:
        """For each real token. The head's rows are found by their inputs, which `last` gave."""
        assert self.columns is not None
        digests, places = self._all_digests(), self.columns[0]
        own = {p: digests[i] for p, i in self.points.items() if p[0] != head}
        found = (
            dict(zip(own, torch.stack(list(own.values()))[:, places], strict=True)) if own else {}
        )
        wanted = (last, "output"), (head, "input"), (head, "output")
        if head is not None and all(point in self.points for point in wanted):
            inputs, outputs = (
                digests[self.points[head, side]].tolist() for side in ("input", "output")
            )
            by_input = dict(zip(inputs, outputs, strict=True))
            logits = [by_input.get(hidden, ABSENT) for hidden in found[wanted[0]].tolist()]
            found[head, "output"] = torch.tensor(logits, dtype=torch.int64, device="cpu")
        return found
