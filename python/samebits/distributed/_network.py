"""The transport between machines: it runs transfers in order, and watches for faults."""

import contextlib
import functools
import hashlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..ops._errors import code_of
from ._ledger import Ledger
from ._mesh import Mesh
from ._monitor import FAILED, INTERRUPTED, Monitor
from ._nccl import NcclWire, loaded_nccl
from ._rendezvous import StoreRendezvous
from ._transfers import Transfers
from ._transport import Primitives, Transport, describe
from ._wire import GlooWire, Wire


@functools.lru_cache(4096)
def _digest(request: str) -> int:
    return int.from_bytes(hashlib.blake2b(request.encode(), digest_size=7).digest(), "little")


def _open_wire(
    rendezvous: StoreRendezvous, device: torch.device, timeout: float, nccl: bool
) -> Wire:
    library = loaded_nccl() if nccl else None
    if all(rendezvous.all_gather(b"nccl" * (library is not None))) and library is not None:
        return NcclWire(library, rendezvous, device)
    return GlooWire(rendezvous, timeout)


class DistributedTransport(Transport):
    name = "distributed"

    def __init__(
        self, rendezvous: StoreRendezvous, device: torch.device, timeout: float, nccl: bool
    ) -> None:
        super().__init__(rendezvous.rank, rendezvous.world_size, device)
        self._process = os.getpid()
        self._calls = threading.Lock()
        self._last_call: torch.cuda.Event | None = None
        with contextlib.ExitStack() as undo:
            mesh = undo.enter_context(contextlib.closing(Mesh(rendezvous, timeout)))
            self._wire = wire = _open_wire(rendezvous, device, timeout, nccl)
            undo.callback(wire.close)
            undo.callback(wire.abort)
            with torch.inference_mode(False):
                self._ledger = ledger = Ledger(
                    self.world_size, torch.device("cpu") if wire.waits_on_host else device
                )
            self._transfers = Transfers(wire, self.world_size)
            stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
            rendezvous.watching(lambda: self._transfers.warm_up(device, stream))

            def give_up() -> None:
                ledger.give_up()
                wire.abort()

            self._monitor = Monitor(mesh, self.rank, self.world_size, timeout, ledger.read, give_up)
            undo.callback(self._monitor.stop)
            self.barrier()
            undo.pop_all()

    def _raise_fault(self, op: str) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{op}: the group belongs to the process that this one was forked from"
            )
        progress = self._ledger.read()
        if self._monitor.fault is None and (progress.is_broken or len(set(progress.requests)) > 1):
            self._monitor.await_fault("another rank has given up, or asked for something else")
        if (fault := self._monitor.fault) is not None:
            raise RuntimeError(f"{op}: {fault}; the group cannot be used again") from None

    @contextlib.contextmanager
    def _watched(self, op: str) -> Iterator[None]:
        """Whatever goes wrong halfway leaves this rank out of step."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.abandon()
            raise
        except RuntimeError as error:
            code_of(error)  # or the error that replaces it would be given its code
            self._monitor.await_fault(f"rank {self.rank} {FAILED}: {str(error).splitlines()[0]}")
            self._raise_fault(op)
        except BaseException:
            self._monitor.declare(f"rank {self.rank} {INTERRUPTED}")
            raise

    @contextlib.contextmanager
    def one_collective(self, request: str, outputs: list[Tensor]) -> Iterator[Primitives]:
        """Compares the ranks' requests first."""
        op = request.split()[0]
        is_alone = self._calls.acquire(blocking=False)
        with contextlib.ExitStack() as stack:
            if is_alone:
                stack.callback(self._calls.release)
            else:
                self._monitor.declare(f"rank {self.rank} ran two collectives of one group at once")
            self._raise_fault(op)
            stack.enter_context(self._in_order())
            self._ledger.enter()
            stack.callback(self._ledger.finish, outputs)
            stack.enter_context(self._watched(op))
            self._agree(request)
            yield self._transfers
            # NCCL's kernels go on after an abort, and send whatever they have.
            if not self._wire.waits_on_host:
                self._ledger.confirm(self._gather_word)

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """After the last call, whatever its stream was."""
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        if self._last_call is not None:
            stream.wait_event(self._last_call)
        yield
        self._last_call = stream.record_event()

    def _agree(self, request: str) -> None:
        digest = _digest(request)
        self._monitor.requests[digest] = request
        device = "cpu" if self._wire.waits_on_host else self.device
        own = torch.full((1,), digest, dtype=torch.int64, device=device)
        self._ledger.compare(self._gather_word(own))
        if self._wire.waits_on_host:  # Gloo would end the process over unequal sizes
            self._raise_fault(request.split()[0])

    def _gather_word(self, own: Tensor) -> Tensor:
        words = own.new_empty(self.world_size)
        self._transfers.all_gather(words, own)
        return words

    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        with self.one_collective(describe("all_reduce", x.shape, x.dtype, widens), [out]) as steps:
            steps.all_reduce(out, x, widens)

    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        request = describe("reduce_scatter", x.shape, x.dtype, widens)
        with self.one_collective(request, [out]) as steps:
            steps.reduce_scatter(out, x, widens)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        with self.one_collective(describe("all_gather", x.shape, x.dtype), [out]) as steps:
            steps.all_gather(out, x)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._meet(describe("empty", shape, dtype))
        return torch.empty(shape, dtype=dtype, device=self.device)

    def barrier(self) -> None:
        self._meet("barrier")

    def _meet(self, request: str) -> None:
        with self.one_collective(request, []):
            pass
        self._wait(request.split()[0])

    def synchronize(self) -> None:
        self._wait("synchronize")

    def _wait(self, op: str) -> None:
        if self.device.type == "cuda" and os.getpid() == self._process:
            pending = torch.cuda.current_stream(self.device), self._last_call
            start = time.monotonic()
            with self._watched(op):
                while not all(work is None or work.query() for work in pending):
                    time.sleep(min((time.monotonic() - start) / 64, 0.001))
        self._raise_fault(op)

    def abandon(self) -> None:
        self._monitor.declare(f"rank {self.rank} {FAILED}")

    def leave(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            with contextlib.suppress(RuntimeError):  # a fault is no reason to stay
                self.synchronize()
        finally:
            self._monitor.stop()
            self._wire.close()
