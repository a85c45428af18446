"""How ranks reach one another before they have a transport."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ._liveness import Process, is_disconnected

Result = TypeVar("Result")

_SECONDS_BETWEEN_LOOKS = 0.5  # for a rank that has died


class _Failure(NamedTuple):
    reason: str
    timeout: float | None  # None if the call was refused for its arguments


@dataclasses.dataclass
class _Seat:
    """What a rank shows the others in the store. It outlives the rank's process."""

    process: Process
    restart: str  # torchrun's count
    nonce: str = ""  # of its latest call, unless that has failed
    timeout: float | None = None  # likewise
    session: str = ""  # the last in which all ranks met
    failures: list[_Failure] = dataclasses.field(default_factory=list)  # of its calls since
    reason: str = ""  # for its last failure

    @classmethod
    def parse(cls, text: bytes) -> "_Seat":
        seat = cls(**json.loads(text))
        seat.process = Process(*seat.process)
        seat.failures = [_Failure(*failure) for failure in seat.failures]
        return seat


class StoreRendezvous:
    """One call of `Group()`, through a process group's store, which needs no device.

    The store keeps whatever earlier calls and earlier processes left there, and ranks may have made
    different numbers of calls. So each call shows a new nonce, and the ranks meet in a session that
    is named after all of theirs. Nothing that is stale can be part of it.
    """

    #: The session's own part of the store.
    store: Any

    def __init__(self, process_group: "dist.ProcessGroup") -> None:
        self.rank, self.world_size = process_group.rank(), process_group.size()
        self._process_group, self._root = process_group, process_group.get_group_store()
        self._seat = _Seat(Process.current(), os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))
        self._nonces: list[str] = []  # of the session, once all ranks are in it
        self._seen_alive: set[Process] = set()
        self._meetings = itertools.count()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Tells the others if anything within it raises."""
        try:
            [earlier] = self._seats([self.rank])
            if earlier is not None and earlier.process == self._seat.process:
                self._seat.session, self._seat.failures = earlier.session, earlier.failures
                self._seat.reason = earlier.reason  # a peer may have yet to read it
            yield
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise RuntimeError(
                "Group: the process group's store is gone; rank 0, if it served that, has died"
            ) from error
        except BaseException as error:
            seat = self._seat
            seat.reason = str(error).removeprefix("Group: ") or type(error).__name__
            if not self._nonces:
                seat.failures.append(_Failure(seat.reason, seat.timeout))
            seat.nonce, seat.timeout = "", None
            with contextlib.suppress(RuntimeError):
                self._show()
            raise

    def meet(self, timeout: float) -> None:
        """Returns once every rank is in a call of its own."""
        self._timeout = self._seat.timeout = timeout
        self._seat.nonce = secrets.token_hex(16)
        self._show()
        everyone, session = range(self.world_size), ""
        nonces: list[str] = []

        def absent() -> list[int]:
            nonlocal session, nonces
            if session and not self._missing(everyone, "here"):
                return []
            seats = self._seats(everyone)
            self._raise_if_this_call_has_failed(seats)
            if (latest := [seat.nonce if seat else "" for seat in seats]) != nonces:
                nonces, session = latest, hashlib.sha256(repr(latest).encode()).hexdigest()[:32]
                self.store = dist.PrefixStore(f"samebits/{session}", self._root)  # type: ignore[attr-defined]
                self.store.set(f"here/{self.rank}", "")
            return self._missing(everyone, "here")

        self._wait(absent)
        self._nonces, self._seat.session, self._seat.failures = nonces, session, []
        self._show()

    def all_gather(self, message: bytes) -> list[bytes]:
        meeting, everyone = str(next(self._meetings)), range(self.world_size)
        self.store.set(f"{meeting}/{self.rank}", message)
        self._wait(lambda: self._missing(everyone, meeting))
        return [self.store.get(f"{meeting}/{rank}") for rank in everyone]

    def watching(self, call: Callable[[], Result]) -> Result:
        """For a call that waits for every rank, and would not notice that one has gone."""
        outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="samebits joining", daemon=True).start()
        peers = [rank for rank in range(self.world_size) if rank != self.rank]
        self._wait(lambda: [] if outcome.done() else peers)
        return outcome.result()

    def _show(self) -> None:
        self._root.set(f"samebits/seats/{self.rank}", json.dumps(vars(self._seat)))

    def _seats(self, ranks: Sequence[int]) -> list[_Seat | None]:
        keys = [f"samebits/seats/{rank}" for rank in ranks]
        return [_Seat.parse(self._root.get(k)) if self._root.check([k]) else None for k in keys]

    def _missing(self, ranks: Sequence[int], meeting: str) -> list[int]:
        if self.store.check([f"{meeting}/{rank}" for rank in ranks]):
            return []
        return [rank for rank in ranks if not self.store.check([f"{meeting}/{rank}"])]

    def _wait(self, absent: Callable[[], list[int]]) -> None:
        start, next_look = time.monotonic(), 0.1
        while ranks := absent():
            waited = time.monotonic() - start
            if waited > next_look:
                next_look = waited + _SECONDS_BETWEEN_LOOKS
                for rank, seat in zip(ranks, self._seats(ranks), strict=True):
                    # It may have come just before it went.
                    if (fate := self._fate(rank, seat)) and rank in absent():
                        raise RuntimeError(f"Group: rank {rank} {fate}")
            if waited > self._timeout:
                raise RuntimeError(
                    f"Group: rank {ranks[0]} did not arrive within {self._timeout:g} s"
                )
            time.sleep(min(0.001 + waited / 20, 0.1))

    def _fate(self, rank: int, seat: _Seat | None) -> str | None:
        """Why a rank will never come, if that is known."""
        if seat is not None:
            if self._nonces and seat.nonce != self._nonces[rank]:
                return f"could not join: {seat.reason}"
            # A seat that an earlier process left says nothing of the one that is yet to come.
            if not seat.process.has_ended():
                self._seen_alive.add(seat.process)
            elif (
                seat.process in self._seen_alive
                or self._nonces
                or seat.session == self._seat.session != ""
            ):
                return "has died"
        return (
            "has died" if rank != self.rank and is_disconnected(self._process_group, rank) else None
        )

    def _raise_if_this_call_has_failed(self, seats: list[_Seat | None]) -> None:
        """A call that fails on one rank fails on all, so that their next calls match."""
        own = self._seat
        for rank, seat in enumerate(seats):
            if seat is None or (seat.session, seat.restart) != (own.session, own.restart):
                continue
            if len(seat.failures) <= len(own.failures) or seat.process.has_ended():
                continue
            reason, timeout = seat.failures[len(own.failures)]
            # A rank that was waited for in vain may be late for that call, or may have skipped it.
            # Only a timeout that differs from the next call's tells which.
            if timeout is None or (timeout == own.timeout and seat.timeout not in (None, timeout)):
                raise RuntimeError(f"Group: rank {rank} could not join: {reason}")


class ThreadRendezvous:
    def __init__(self, world_size: int) -> None:
        self._arriving = [b""] * world_size
        self._complete: list[bytes] = []
        self._barrier = threading.Barrier(world_size, self._finish)

    def _finish(self) -> None:
        self._complete = list(self._arriving)

    def all_gather(self, rank: int, message: bytes) -> list[bytes]:
        self._arriving[rank] = message
        self._barrier.wait()
        return self._complete

    def close(self) -> None:
        """A rank will never come."""
        self._barrier.abort()
