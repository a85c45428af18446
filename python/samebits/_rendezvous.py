"""How ranks reach one another before they have a transport."""

import itertools
import threading
import time

import torch.distributed as dist


class StoreRendezvous:
    """Through a process group's store, which needs no device and shows who is missing."""

    def __init__(self, process_group: "dist.ProcessGroup", timeout: float) -> None:
        self.rank, self.world_size = process_group.rank(), process_group.size()
        store = process_group.get_group_store()
        earlier = store.add(f"samebits/groups/{self.rank}", 1)
        #: This group's own.
        self.store = dist.PrefixStore(f"samebits/{earlier}", store)  # type: ignore[attr-defined]
        self._timeout = timeout
        self._meetings = itertools.count()

    def all_gather(self, message: bytes) -> list[bytes]:
        meeting = next(self._meetings)
        keys = [f"{meeting}/{rank}" for rank in range(self.world_size)]
        self.store.set(keys[self.rank], message)  # type: ignore[arg-type]
        start = time.monotonic()
        for rank, key in enumerate(keys):
            while not self.store.check([key]):
                waited = time.monotonic() - start
                if waited > self._timeout:
                    raise RuntimeError(
                        f"Group: rank {rank} did not arrive within {self._timeout:g} s"
                    )
                time.sleep(min(0.001 + waited / 20, 0.1))
        return [self.store.get(key) for key in keys]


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
