"""The primitives over NCCL or Gloo: all-to-all, the local tree, then all-gather."""

import torch
from torch import Tensor

from ..ops._registration import operator
from ._transport import Primitives, own_shape
from ._wire import Wire

# All ranks' bytes together, up to which each rank sums everything.
_ONE_SHOT_BYTES = 256 << 10

SUM_PARTS = operator("sum_parts", lambda *_: None)


def _bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor, which may have any stride if it has one element."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


class Transfers(Primitives):
    """They only move and add. The transport sees to it that the ranks agree, and are alive."""

    def __init__(self, wire: Wire, world_size: int) -> None:
        self._wire, self.world_size = wire, world_size

    def warm_up(self, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        """NCCL connects, on the host, at a transfer's first use; and a kernel's first use could
        wait for a transfer that never ends. This waits for every rank, and has no timeout."""
        if stream is not None:  # on a thread that does nothing else
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        own = torch.zeros(self.world_size, dtype=torch.int64, device=device)
        self._wire.all_to_all(_bytes(torch.empty_like(own)), _bytes(own))
        self._wire.all_gather(_bytes(torch.empty_like(own)), _bytes(own[:1]))
        if stream is not None:
            stream.synchronize()

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """`out` may end before the last ranks' parts do."""
        if x.numel() == 0:
            return
        is_whole = out.numel() == x.numel() * self.world_size
        whole = out if is_whole else x.new_empty(x.numel() * self.world_size)
        self._wire.all_gather(_bytes(whole), _bytes(x))
        if not is_whole:
            out.view(-1).copy_(whole[: out.numel()])

    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        """`out` is this rank's part of the sum of x, which is padded with zeros to whole parts."""
        if out.numel() == 0:
            return
        sent = x.view(-1)
        if padding := out.numel() * self.world_size - x.numel():
            sent = torch.nn.functional.pad(sent, (0, padding))
        parts = x.new_empty((self.world_size, *out.shape))
        self._wire.all_to_all(_bytes(parts), _bytes(sent))
        if x.dtype == torch.int64:
            torch.sum(parts, 0, out=out)
        else:
            SUM_PARTS(out, parts, widens)

    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        if x.nbytes * self.world_size <= _ONE_SHOT_BYTES:
            parts = x.new_empty((self.world_size, *x.shape))
            self.all_gather(parts, x)
            SUM_PARTS(out.view(-1), parts.view(self.world_size, x.numel()), widens)
        else:
            part = x.new_empty(own_shape(x.view(-1), self.world_size))
            self.reduce_scatter(part, x, widens)
            self.all_gather(out, part)
