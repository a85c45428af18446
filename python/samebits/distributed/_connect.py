"""From a process group to a transport."""

import logging
import warnings

import torch
import torch.distributed as dist

from ..ops._errors import Code, code_of
from ._heap import HeapTransport
from ._network import DistributedTransport
from ._rendezvous import StoreRendezvous
from ._transport import Transport

Device = torch.device | str | int

#: Of the heap.
MOST_RANKS = 16

_TRANSPORTS = ("auto", "heap", "distributed")
_LONGEST_TIMEOUT = 365 * 24 * 3600.0
_log = logging.getLogger("samebits")


def checked_device(op: str, device: Device) -> torch.device:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise RuntimeError(f"{op}: device is {device}; expected the CPU or an NVIDIA GPU")
    if (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"{op}: no GPU {device}; PyTorch sees {torch.cuda.device_count()}")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def checked_limits(op: str, heap_size: int, timeout: float) -> tuple[int, float]:
    if not isinstance(heap_size, int) or not 0 < heap_size < 1 << 63:
        raise RuntimeError(f"{op}: heap_size={heap_size!r}; expected a whole number of bytes")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise RuntimeError(f"{op}: timeout={timeout!r}; expected more than 0 seconds")
    return heap_size, min(timeout, _LONGEST_TIMEOUT)


def default_process_group() -> "dist.ProcessGroup":
    if not dist.is_available() or dist.group.WORLD is None:
        raise RuntimeError(
            "Group: call torch.distributed.init_process_group first; "
            "or use samebits.launch for ranks in one process"
        )
    return dist.group.WORLD


def connect(
    process_group: "dist.ProcessGroup",
    device: Device | None,
    transport: str,
    heap_size: int,
    timeout: float,
) -> Transport:
    if not isinstance(process_group, dist.ProcessGroup):
        raise RuntimeError(f"Group: {process_group!r} is not a process group that has this rank")
    rendezvous = StoreRendezvous(process_group)
    with rendezvous.attempt():
        return _join(rendezvous, process_group, device, transport, heap_size, timeout)


def _join(
    rendezvous: StoreRendezvous,
    process_group: "dist.ProcessGroup",
    device: Device | None,
    transport: str,
    heap_size: int,
    timeout: float,
) -> Transport:
    if transport not in _TRANSPORTS:
        raise RuntimeError(f"Group: transport={transport!r}; expected one of {_TRANSPORTS}")
    heap_size, timeout = checked_limits("Group", heap_size, timeout)
    has_nccl = "cuda:nccl" in str(dist.get_backend_config(process_group))
    if device is None:
        device = (process_group.bound_device_id or "cuda") if has_nccl else "cpu"
    device = checked_device("Group", device)

    rendezvous.meet(timeout)
    rank, world_size = rendezvous.rank, rendezvous.world_size
    own = f"transport={transport!r} on {device.type}"
    for peer, theirs in enumerate(rendezvous.all_gather(own.encode())):
        if theirs.decode() != own:
            raise RuntimeError(f"Group: rank {peer} has {theirs.decode()}, but rank {rank} {own}")

    if transport == "auto" and world_size > MOST_RANKS:
        _log.info("chose the distributed transport: the heap has at most %d ranks", MOST_RANKS)
    elif transport != "distributed":
        try:
            heap = HeapTransport(
                rank, world_size, device, heap_size, timeout, rendezvous.all_gather
            )
        except RuntimeError as error:
            code = code_of(error)
            if transport == "heap" or code not in (Code.OUT_OF_REACH, Code.NO_PEER_ACCESS):
                raise
            if code == Code.NO_PEER_ACCESS:
                warnings.warn(
                    f"{error}. The group takes the distributed transport, which has the same bits "
                    'and is slower; transport="distributed" chooses it without this warning',
                    RuntimeWarning,
                    stacklevel=4,
                )
            _log.info("chose the distributed transport: %s", error)
        else:
            if transport == "auto":
                _log.info("chose the heap transport: the ranks can share memory")
            return heap
    return DistributedTransport(rendezvous, device, timeout, has_nccl and device.type == "cuda")
