"""Watches a rank of the distributed transport from another thread, and finds who is at fault."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ._mesh import Mesh

_TICK = 0.02
# A call may still finish with what a peer sent before it stopped.
_GRACE = 0.5
# How long the rank that asked for something else gets to say what.
_PATIENCE = 2.0

LEFT = "has already returned, or closed the group"
FAILED = "has failed"
INTERRUPTED = "was interrupted"
DIED = "has died"


class Progress(NamedTuple):
    entered: int  # calls that have begun, on the device
    finished: int
    is_broken: bool  # some rank has not vouched for what it sent
    requests: list[int]  # each rank's digest in the latest call, or the first where they differed


@dataclasses.dataclass
class _Peer:
    waits_in: tuple[int, float] = (0, 0.0)  # a call, and when it last said so
    asked_for: str | None = None
    requests: list[int] | None = None  # the digests that it saw differ
    fault: str | None = None
    stopped_at: float = 0.0
    finished: int = 0  # when it left


class Monitor:
    """`give_up` is called once, with `fault` set, on whichever thread finds one."""

    def __init__(
        self,
        mesh: Mesh,
        rank: int,
        world_size: int,
        timeout: float,
        progress: Callable[[], Progress],
        give_up: Callable[[], None],
    ) -> None:
        #: The first one, in words that name a rank.
        self.fault: str | None = None
        #: What this rank's digests stand for.
        self.requests: dict[int, str] = {}
        self._mesh, self._rank, self._timeout = mesh, rank, timeout
        self._progress, self._give_up = progress, give_up
        self._peers = {peer: _Peer() for peer in range(world_size) if peer != rank}
        self._lock = threading.Lock()
        self._disagreed_at: float | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="samebits monitor", daemon=True)
        self._thread.start()

    def declare(self, fault: str) -> None:
        with self._lock:
            if self.fault is not None:
                return
            self.fault = fault
        self._give_up()

    def await_fault(self, otherwise: str) -> None:
        """For a rank that has seen something go wrong, but not whose fault it is."""
        deadline = time.monotonic() + _PATIENCE + 2 * _GRACE
        while self.fault is None and time.monotonic() < deadline:
            time.sleep(_TICK)
        self.declare(otherwise)

    def stop(self) -> None:
        self._stopping = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        call, since = 0, 0.0
        while not self._stopping and self.fault is None:
            for peer, news in self._mesh.listen(_TICK):
                self._hear(self._peers[peer], peer, news)
            progress, now = self._progress(), time.monotonic()
            if len(set(progress.requests)) > 1:
                self._explain_disagreement(progress.requests, now)
            elif progress.entered != call:
                call, since = progress.entered, now
            elif progress.entered > progress.finished or progress.is_broken:
                self._mesh.tell({"waits_in": call}, can_drop=True)
                self._look_for_fault(call, now - since, now)
        if self.fault is None:
            self._mesh.tell({"finished": self._progress().finished})
        else:
            # Whom a rank disagrees with depends on its own side.
            own = self._disagreed_at is not None
            self._mesh.tell({"fault": f"rank {self._rank} {FAILED}" if own else self.fault})
        # Closing with something unread would reset the connections, and lose those last words.
        while not self._stopping:
            list(self._mesh.listen(_TICK))
        list(self._mesh.listen(0))
        self._mesh.close()

    @staticmethod
    def _hear(peer: _Peer, rank: int, news: dict[str, Any] | None) -> None:
        now = time.monotonic()
        if news is not None and "waits_in" in news:
            peer.waits_in = news["waits_in"], now
        elif news is not None and "asked_for" in news:
            peer.asked_for, peer.requests = news["asked_for"], news["requests"]
        elif peer.fault is None:
            peer.stopped_at = now
            if news is None:
                peer.fault = f"rank {rank} {DIED}"
            else:
                peer.fault = news.get("fault", f"rank {rank} {LEFT}")
                peer.finished = news.get("finished", 0)

    def _look_for_fault(self, call: int, waited: float, now: float) -> None:
        stopped = [peer for peer in self._peers.values() if peer.fault and peer.finished < call]
        if stopped:
            first = min(stopped, key=lambda p: (DIED not in (p.fault or ""), p.stopped_at))
            if min(waited, now - first.stopped_at) <= _GRACE and waited <= self._timeout:
                return
            if first.requests is None:
                self.declare(first.fault or "")
            else:  # it gave up before the digests had reached this rank
                self._explain_disagreement(first.requests, now)
        elif waited > self._timeout and self._peers:
            late = min(self._peers, key=lambda rank: self._peers[rank].waits_in)
            self.declare(f"rank {late} did not arrive within {self._timeout:g} s")

    def _explain_disagreement(self, digests: list[int], now: float) -> None:
        ours = self.requests.get(digests[self._rank], "something else")
        if self._disagreed_at is None:
            self._disagreed_at = now
            self._mesh.tell({"asked_for": ours, "requests": digests})
        other = next(rank for rank in self._peers if digests[rank] != digests[self._rank])
        theirs = self._peers[other].asked_for
        if theirs is not None or now - self._disagreed_at > _PATIENCE:
            self.declare(
                f"rank {other} asked for {theirs or 'something else'}, "
                f"but rank {self._rank} for {ours}"
            )
