"""A communicator of the NCCL that PyTorch has loaded.

It is not one of PyTorch's process groups, because their watchdog answers a dead peer by stalling
for a minute and then alarming every other group of the process.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

import torch
from torch import Tensor

from ._rendezvous import StoreRendezvous
from ._wire import Wire

_UINT8 = 1  # an ncclDataType_t


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def loaded_nccl() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnccl.so.2", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


class NcclWire(Wire):
    """Its transfers are on the current stream."""

    waits_on_host = False

    def __init__(
        self, library: ctypes.CDLL, rendezvous: StoreRendezvous, device: torch.device
    ) -> None:
        self._library, self._device, self._world_size = library, device, rendezvous.world_size
        self._communicator, name = c_void_p(), _UniqueId()
        self._in_use, self._ending = threading.Lock(), threading.Lock()
        self._ended = threading.Event()
        if rendezvous.rank == 0:
            self._call("GetUniqueId", byref(name))
        name = _UniqueId.from_buffer_copy(rendezvous.all_gather(bytes(name))[0])

        def start() -> None:
            torch.cuda.set_device(device)  # of a thread that does nothing else
            seat = self._world_size, name, rendezvous.rank
            self._call("CommInitRank", byref(self._communicator), *seat)

        rendezvous.watching(start)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nccl{function}")(*arguments):
            reason = self._library.ncclGetErrorString(status).decode(errors="replace")
            raise RuntimeError(f"nccl{function}: {reason}")

    @contextlib.contextmanager
    def _using(self) -> Iterator[tuple[c_void_p, c_void_p]]:
        """Yields the last two arguments of a transfer."""
        with self._in_use, torch.cuda.device(self._device):
            if self._ending.locked():
                raise RuntimeError("NCCL was given up")
            yield self._communicator, c_void_p(torch.cuda.current_stream().cuda_stream)

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        size = len(x) // self._world_size
        with self._using() as place:
            self._call("GroupStart")
            try:
                for peer in range(self._world_size):
                    for function, tensor in ("Send", x), ("Recv", out):
                        part = c_void_p(tensor.data_ptr() + peer * size), c_size_t(size)
                        self._call(function, *part, _UINT8, peer, *place)
            finally:
                self._call("GroupEnd")

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        tensors = c_void_p(x.data_ptr()), c_void_p(out.data_ptr())
        with self._using() as place:
            self._call("AllGather", *tensors, c_size_t(len(x)), _UINT8, *place)

    def _end(self, function: str) -> None:
        """On a thread of its own: NCCL does not return from it while a graph has its kernels."""

        def end() -> None:
            # A call that is still in NCCL after this long waits for a peer, until it is aborted.
            if self._in_use.acquire(timeout=1):
                self._in_use.release()
            getattr(self._library, f"nccl{function}")(self._communicator)
            self._ended.set()

        if self._ending.acquire(blocking=False):
            threading.Thread(target=end, name="samebits NCCL", daemon=True).start()

    def abort(self) -> None:
        self._end("CommAbort")

    def close(self) -> None:
        self._end("CommDestroy")  # which first sends what the peers have yet to receive
        self._ended.wait(5)
