"""How far a rank of the distributed transport has come, and whether its results can be trusted."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._monitor import Progress

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Ledger:
    """A rank's progress, kept where its transfers run so that a graph's replay counts too."""

    def __init__(self, world_size: int, device: torch.device) -> None:
        pinned = device.type == "cuda"
        # As in Progress: entered, finished, is_broken, and then the requests.
        self._entries = torch.zeros(3 + world_size, dtype=torch.int64, device=device)
        self._shown = torch.zeros(
            3 + world_size, dtype=torch.int64, device="cpu", pin_memory=pinned
        )
        self._given_up = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=pinned)
        self._is_broken = torch.zeros((), dtype=torch.bool, device=device)

    def _show(self) -> None:
        self._shown.copy_(self._entries, non_blocking=True)

    def read(self) -> Progress:
        entered, finished, is_broken, *requests = self._shown.tolist()
        return Progress(entered, finished, is_broken != 0, requests)

    def give_up(self) -> None:
        self._given_up.fill_(True)

    def enter(self) -> None:
        self._entries[0].add_(1)
        self._show()

    def compare(self, requests: Tensor) -> None:
        kept = self._entries[3:]
        torch.where(self._is_broken, kept, requests, out=kept)
        self._is_broken.logical_or_((kept != kept[0]).any())
        self._show()

    def _notice_giving_up(self) -> Tensor:
        is_broken = self._is_broken
        return is_broken.logical_or_(self._given_up.to(is_broken.device, non_blocking=True))

    def confirm(self, all_gather: Callable[[Tensor], Tensor]) -> None:
        """Each rank vouches, with the number of the call, for all that it has sent."""
        call = self._entries[:1]
        vouched = all_gather(call.masked_fill(self._notice_giving_up(), 0))
        self._is_broken.logical_or_((vouched != call).any())

    def finish(self, outputs: Sequence[Tensor]) -> None:
        is_broken = self._notice_giving_up()
        for output in outputs if is_broken.is_cuda or is_broken.item() else ():
            nan = 0xFF if output.dtype == torch.uint8 else (1 << 8 * output.element_size() - 1) - 1
            output.view(_INTEGERS[output.element_size()]).masked_fill_(is_broken, nan)
        self._entries[1].add_(1)
        self._entries[2].copy_(is_broken)
        self._show()
