"""Ranks as threads of one process."""

import contextlib
import contextvars
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ._connect import MOST_RANKS, Device, checked_device, checked_limits
from ._group import Group
from ._heap import HeapTransport
from ._rendezvous import ThreadRendezvous

Result = TypeVar("Result")

# Once a rank has raised, how long the others get to notice, in seconds.
_GRACE = 5.0

_rank_thread = threading.local()
_log = logging.getLogger("samebits")


def launched_group() -> Group | None:
    """That of the rank whose thread this is."""
    return getattr(_rank_thread, "group", None)


def _settings_for_a_rank(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Made on the caller's thread, and entered on the rank's."""
    records, infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        for kind in ("cpu", "cuda")
    ]
    caches_casts, default_device = torch.is_autocast_cache_enabled(), torch.get_default_device()
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(device))

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(infers))
            stack.enter_context(torch.set_grad_enabled(records))
            # PyTorch's one backward thread for each GPU would hang in one rank's collective.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, dtype, is_enabled in casts:
                if is_enabled:
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches_casts))
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            yield

    return enter()


def launch(
    fn: Callable[[Group], Result],
    world_size: int,
    *,
    device: Device = "cpu",
    heap_size: int = 1 << 28,
    timeout: float = 600.0,
) -> list[Result]:
    """`[fn(g) for each rank]`, on a thread for each, all on one device. On a GPU each has its own
    current stream. They have the caller's gradient mode, autocast and default device.

    If one raises, the others' calls of the group raise too, and the first exception is raised here.
    A rank that is blocked in anything else is left behind after five seconds.
    """
    if not isinstance(world_size, int) or not 1 <= world_size <= MOST_RANKS:
        raise RuntimeError(f"launch: world_size={world_size!r}; use 1 to {MOST_RANKS}")
    limits = checked_limits("launch", heap_size, timeout)
    if not str(device).startswith("cpu"):
        # The ranks' streams need queues of their own. CUDA reads this when it starts.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    place = checked_device("launch", device)
    rendezvous, turn = ThreadRendezvous(world_size), threading.Lock()
    transports: list[HeapTransport] = []
    results: list[Any] = [None] * world_size
    errors: list[BaseException] = []
    finished = threading.Semaphore(0)

    def run(rank: int, settings: contextlib.AbstractContextManager[None]) -> None:
        meet = functools.partial(rendezvous.all_gather, rank)
        try:
            with settings:
                transport = HeapTransport(rank, world_size, place, *limits, meet, turn)
                transports.append(transport)
                group = _rank_thread.group = Group.__new__(Group)
                group._start(transport, None)
                with group:
                    try:
                        results[rank] = fn(group)
                        if not transport.has_raised_fault:  # one that `fn` has not seen
                            group.synchronize()
                    except BaseException as error:
                        errors.append(error)  # before the others are told, and add theirs
                        transport.abandon()
        except BaseException as error:
            errors.append(error)
            rendezvous.close()
        finally:
            finished.release()

    threads = [
        threading.Thread(
            target=contextvars.copy_context().run,
            args=(run, rank, _settings_for_a_rank(place)),
            name=f"rank {rank}",
            daemon=True,
        )
        for rank in range(world_size)
    ]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            # A signal that another thread has taken does not end a wait.
            while not errors and not finished.acquire(timeout=0.1):
                pass
    except BaseException:
        rendezvous.close()
        for transport in transports:
            transport.abandon()
        raise
    finally:
        deadline = time.monotonic() + _GRACE
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                _log.warning(
                    "launch: %s is blocked outside the group, and is left running", thread.name
                )
    if errors:
        raise errors[0]
    return results
