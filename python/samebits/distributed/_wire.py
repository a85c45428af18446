"""What moves the bytes of the distributed transport. Each group has its own, so that giving it up
spares the caller's process group."""

import abc
import contextlib
import datetime
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_compat import all_gather_into, gloo_contexts
from ._liveness import expect_nothing
from ._rendezvous import StoreRendezvous

_POLL = datetime.timedelta(milliseconds=50)


class Wire(abc.ABC):
    """Its tensors are flat bytes."""

    #: Whether a transfer has finished when its call returns.
    waits_on_host: bool

    @abc.abstractmethod
    def all_to_all(self, out: Tensor, x: Tensor) -> None: ...

    @abc.abstractmethod
    def all_gather(self, out: Tensor, x: Tensor) -> None: ...

    @abc.abstractmethod
    def abort(self) -> None:
        """Ends the transfer that is waiting, if one is. Any thread may call it."""

    @abc.abstractmethod
    def close(self) -> None: ...


class GlooWire(Wire):
    waits_on_host = True

    def __init__(self, rendezvous: StoreRendezvous, timeout: float) -> None:
        store = dist.PrefixStore("gloo", rendezvous.store)  # type: ignore[attr-defined]
        patience = datetime.timedelta(seconds=timeout + 60)  # the group is the first to notice
        seat = rendezvous.rank, rendezvous.world_size
        self._backend: Any = rendezvous.watching(
            lambda: dist.ProcessGroupGloo(store, *seat, patience)
        )
        self._peers = [rank for rank in range(rendezvous.world_size) if rank != rendezvous.rank]
        self._is_aborted = False

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        options = dist.AllToAllOptions()
        self._move(lambda to, of: self._backend.alltoall_base(to, of, [], [], options), out, x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._move(all_gather_into(self._backend), out, x)

    def _move(self, start: Callable[[Tensor, Tensor], Any], out: Tensor, x: Tensor) -> None:
        # A transfer that was given up may still write.
        received = torch.empty(out.shape, dtype=out.dtype, device="cpu")
        work = start(received, x.cpu())
        while not work.is_completed():
            if self._is_aborted:
                raise RuntimeError("Gloo was given up")
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL)
        work.wait()
        out.copy_(received)

    def abort(self) -> None:
        self._is_aborted = True

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is None or not self._is_aborted:
            return
        # Gloo cannot abort, and its destructor would wait for the transfer. But a receive that
        # times out makes it drop all of its connections, which ends that.
        for context, peer in itertools.product(range(gloo_contexts(backend)), self._peers):
            with contextlib.suppress(RuntimeError):
                expect_nothing(backend, peer, context).wait(datetime.timedelta(milliseconds=1))
