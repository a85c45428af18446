"""What the heap needs that no operator can do in PyTorch 2.10's stable ABI: take a callback, give
memory with a deleter, or run with the GIL."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..ops._errors import code_of
from ..ops._host import PATH
from ._transport import DTYPES

#: Every rank's bytes, from this one's.
AllGather = Callable[[bytes], list[bytes]]

#: Raises what a signal's handler has raised during a wait, if anything.
raise_signal = ctypes.PyDLL(PATH).samebits_raise_signal

_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_int64)
_library = ctypes.CDLL(PATH)


def _function(name: str, *types: Any) -> Callable[..., None]:
    function = getattr(_library, f"samebits_{name}")
    function.argtypes, function.restype = types, c_char_p

    def call(*arguments: object) -> None:
        if error := function(*arguments):
            raise RuntimeError(error.decode(errors="replace"))

    return call


_join = _function("join", c_int64, c_int, c_int, c_int, c_int64, c_double, _Callback)
_empty = _function("empty", c_int64, POINTER(c_int64), c_int, c_int, c_void_p, c_void_p)
_release = _function("release", c_void_p)


def join(
    number: int,
    rank: int,
    world_size: int,
    device: torch.device,
    heap_size: int,
    timeout: float,
    all_gather: AllGather,
) -> None:
    raised: list[BaseException] = []

    def callback(own: int, everyone: int, size: int) -> bool:
        try:
            messages = b"".join(all_gather(ctypes.string_at(own, size)))
            if len(messages) != size * world_size:
                raise RuntimeError("Group: the ranks have different versions of samebits")
            ctypes.memmove(everyone, messages, len(messages))
        except BaseException as error:
            raised.append(error)
        return not raised

    index = device.index if device.type == "cuda" else -1
    try:
        _join(number, rank, world_size, index, heap_size, timeout, _Callback(callback))
    except RuntimeError as error:
        if raised:
            code_of(error)  # or the callback's error would be given that code
            raise raised[0] from None
        raise


def allocate(number: int, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, c_void_p]:
    """An address in the group's heap, and what owns the memory there."""
    data, owner = c_void_p(), c_void_p()
    described = (c_int64 * len(shape))(*shape), len(shape), DTYPES.index(dtype)
    _empty(number, *described, byref(data), byref(owner))
    return data.value or 0, owner


class _GpuMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


def as_tensor(
    address: int, owner: c_void_p, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Of what `allocate` gave. The owner is released with the tensor's storage."""
    size, on_gpu = math.prod(shape) * dtype.itemsize, device.type == "cuda"
    memory = _GpuMemory(address, size) if on_gpu else (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _release, owner).atexit = False
    tensor = torch.empty(0, dtype=dtype, device=device)
    if size == 0:
        return tensor.new_empty(shape)
    # Either keeps `memory` for as long as the storage lives.
    if on_gpu:
        flat = torch.as_tensor(memory, device=device)
    else:
        flat = torch.frombuffer(memory, dtype=torch.uint8)
    return tensor.set_(flat.untyped_storage()).resize_(shape)
