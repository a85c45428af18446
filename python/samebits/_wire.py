"""NCCL and Gloo, moving bytes only. Each is a group's own, so that giving it up spares the
caller's process group."""

import abc
import contextlib
import ctypes
import datetime
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._rendezvous import StoreRendezvous

_POLL = datetime.timedelta(milliseconds=50)


class Wire(abc.ABC):
    """Its tensors are flat bytes. `patience` is longer than the group's timeout, so that the group
    is the first to notice."""

    #: Whether a transfer has finished when its call returns.
    waits_on_host: bool
    _backend: Any

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        options = dist.AllToAllOptions()
        self._move(lambda to, of: self._backend.alltoall_base(to, of, [], [], options), out, x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._move(lambda to, of: self._backend._allgather_base(to, of), out, x)

    @abc.abstractmethod
    def _move(self, start: Callable[[Tensor, Tensor], Any], out: Tensor, x: Tensor) -> None: ...

    @abc.abstractmethod
    def abort(self) -> None:
        """Ends the transfer that is waiting, if one is. Any thread may call it."""

    @abc.abstractmethod
    def close(self) -> None: ...


class GlooWire(Wire):
    waits_on_host = True

    def __init__(self, rendezvous: StoreRendezvous, patience: datetime.timedelta) -> None:
        store = dist.PrefixStore("gloo", rendezvous.store)
        self._backend = dist.ProcessGroupGloo(
            store, rendezvous.rank, rendezvous.world_size, patience
        )
        self._is_aborted = False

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


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class NcclWire(Wire):
    waits_on_host = False

    def __init__(self, rendezvous: StoreRendezvous, patience: datetime.timedelta) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = patience
        store = dist.PrefixStore("nccl", rendezvous.store)
        # Otherwise PyTorch ends this process when a peer dies.
        with _environment("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
            self._backend = dist.ProcessGroupNCCL(
                store, rendezvous.rank, rendezvous.world_size, options
            )
        # NCCL does not return from this while a graph has its kernels.
        self._aborting = threading.Thread(target=self._backend.abort, daemon=True)
        self._once = threading.Lock()

    def _move(self, start: Callable[[Tensor, Tensor], Any], out: Tensor, x: Tensor) -> None:
        start(out, x).wait()  # it is the stream that waits

    def abort(self) -> None:
        if self._once.acquire(blocking=False):
            self._aborting.start()

    def close(self) -> None:
        self.abort()
        self._aborting.join(5)
