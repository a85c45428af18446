"""What moves the bytes of the distributed transport. Each group has its own, so that giving it up
spares the caller's process group."""

import abc
import contextlib
import ctypes
import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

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
        self._backend: Any = dist.ProcessGroupGloo(
            store, rendezvous.rank, rendezvous.world_size, patience
        )
        self._is_aborted = False

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        options = dist.AllToAllOptions()
        self._move(lambda to, of: self._backend.alltoall_base(to, of, [], [], options), out, x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._move(self._backend._allgather_base, out, x)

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
        # Gloo cannot abort, and its destructor would wait for the transfer.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))

    def close(self) -> None:
        self._backend = None
