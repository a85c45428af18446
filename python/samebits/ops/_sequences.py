"""Padded and packed rows, as the kernels that carry a state take them: runs of real tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._attention import RealKeys
from ._library import require


class Runs:
    """`offsets` are where the sequences begin among the packed tokens. Without them, those are
    `count` sequences of one length."""

    def __init__(
        self, rows: Sequence[int], offsets: Tensor | None = None, real: Tensor | None = None
    ) -> None:
        """`rows` is [batch, tokens] or [tokens]. `offsets` count all of those, and `real` has that
        shape."""
        self._rows, self.offsets = rows, offsets
        self.count = math.prod(rows[:-1]) if offsets is None else offsets.shape[0] - 1
        self._order = self._places = None
        if real is None:
            return
        (order,), (counts,) = RealKeys.of(real.reshape(1, -1))
        if offsets is None:
            offsets = torch.arange(self.count + 1, device=real.device) * rows[-1]
        self.offsets = F.pad(counts, (1, 0))[offsets]
        self._order = order
        self._places = _moved(torch.arange(len(order), device=order.device), order)

    @classmethod
    def checked(
        cls, op: str, rows: Sequence[int], cu_seqlens: Tensor | None, mask: Tensor | None
    ) -> "Runs":
        if cu_seqlens is not None and (cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 1):
            raise RuntimeError(
                f"{op}: cu_seqlens has shape {list(cu_seqlens.shape)}; expected [sequences + 1]"
            )
        if mask is None:
            return cls(rows, cu_seqlens)
        if mask.shape != tuple(rows):
            raise RuntimeError(f"{op}: mask has shape {list(mask.shape)}; expected {list(rows)}")
        if cu_seqlens is not None:
            is_inside = (cu_seqlens >= 0) & (cu_seqlens <= mask.numel())
            require(is_inside.all(), f"{op}: cu_seqlens must lie from 0 to the number of tokens")
        return cls(rows, cu_seqlens, mask != 0)

    def pack(self, x: Tensor) -> Tensor:
        """To [tokens, ...], with the padding last."""
        x = x.flatten(0, len(self._rows) - 1)
        return x if self._places is None else _moved(x, self._places)

    def unpack(self, x: Tensor) -> Tensor:
        x = x if self._order is None else _moved(x, self._order)
        return torch.unflatten(x, 0, self._rows)


def _moved(x: Tensor, places: Tensor) -> Tensor:
    """The gradient of this is a gather, where that of a gather would add with atomics."""
    return torch.empty_like(x, memory_format=torch.contiguous_format).index_copy(0, places, x)


def check_pool(
    op: str, state: Tensor | None, slots: Tensor | None, past: Tensor | None, *inputs: Tensor
) -> None:
    if slots is None and past is not None:
        raise RuntimeError(f"{op}: past is for states in a pool; give slots too")
    if slots is not None and state is None:
        raise RuntimeError(f"{op}: slots pick from a pool of states; pass that as state")
    if slots is None or not torch.is_grad_enabled():
        return
    if any(x is not None and x.requires_grad for x in (state, *inputs)):
        raise RuntimeError(
            f"{op}: a pool is updated in place and has no gradient, but an argument requires one; "
            "leave out slots, or use torch.no_grad()"
        )
