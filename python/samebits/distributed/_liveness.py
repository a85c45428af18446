"""Whether a rank's process has ended, for ranks that have no transport to tell them yet."""

import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._torch_compat import cpu_backend

# No rank ever sends with it.
_UNUSED_TAG = 0x5A3EB175


def machine(namespace: str) -> str:
    """The same for processes that share this kind of Linux namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink(f'/proc/self/ns/{namespace}')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """None unless it is running."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state in b"ZX" else fields[18].decode()


class Process(NamedTuple):
    machine: str
    pid: int
    start_time: str | None

    @classmethod
    def current(cls) -> "Process":
        return cls(machine("pid"), os.getpid(), _start_time(os.getpid()))

    def has_ended(self) -> bool:
        """False for one on another machine, of which nothing can be known."""
        return self.machine == machine("pid") and _start_time(self.pid) != self.start_time


def expect_nothing(gloo: Any, peer: int, context: int = 0) -> "dist.Work":
    """A receive that never completes. Gloo refuses it at once if the connection has ended."""
    work: dist.Work = gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG + context)
    return work


def is_disconnected(process_group: "dist.ProcessGroup", peer: int) -> bool:
    """Gloo connects all ranks when it starts, so it knows of one that has never made a `Group`.
    NCCL does not."""
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"  # then asking would connect
    if is_lazy or "cpu:gloo" not in str(dist.get_backend_config(process_group)):
        return False
    gloo = cpu_backend(process_group)
    try:
        expect_nothing(gloo, peer)
    except RuntimeError:
        return True
    return False
