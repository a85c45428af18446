"""The transport over the symmetric heap, which the C++ library runs."""

import contextlib
import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..ops._errors import PATH, Code, code_of, raise_if_out_of_memory
from ..ops._library import FLOATS
from ..ops._registration import operator
from ._transport import Norm, Normalized, Product, Transport, find

#: Every rank's bytes, from this one's.
AllGather = Callable[[bytes], list[bytes]]

# In the order of samebits::DType.
DTYPES = (*FLOATS, torch.float8_e4m3fn, torch.uint8)

_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_int64)
_library = ctypes.CDLL(PATH)
_raise_signal = ctypes.PyDLL(PATH).samebits_raise_signal


def _function(name: str, *types: Any) -> Callable[..., None]:
    function = getattr(_library, f"samebits_{name}")
    function.argtypes, function.restype = types, c_char_p

    def call(*arguments: object) -> None:
        if error := function(*arguments):
            raise RuntimeError(error.decode(errors="replace"))

    return call


_join = _function("join", c_int64, c_int, c_int, c_int, c_int64, c_double, _Callback)
_close = _function("close", c_int64)
_abandon = _function("abandon", c_int64)
_synchronize = _function("synchronize", c_int64, c_void_p)
_barrier = _function("barrier", c_int64)
_empty = _function("empty", c_int64, POINTER(c_int64), c_int, c_int, c_void_p, c_void_p)
_release = _function("release", c_void_p)
_check_shards = _function("check_shards", c_int64, c_int64, c_int)


def shards_per_rank(k: int, shards: int, world_size: int) -> int:
    """Raises, with the numbers that would work, if the world would change the order of the sum."""
    if not isinstance(shards, int) or abs(shards) >= 1 << 63:
        raise RuntimeError(f"linear: shards={shards!r}; expected a whole number")
    _check_shards(k, shards, world_size)
    return shards // world_size


def _fake_norm(x: Tensor, *settings: Any) -> Normalized:
    *norm, group, widens = settings
    return Norm._make([*norm, widens]).empty_results(
        x, find("reduce_scatter_norm", group).world_size
    )


def _fake_linear(*arguments: Any) -> Tensor:
    return Product(*arguments[:-1]).empty_result(find("linear", arguments[-1]).world_size)


HEAP_ALL_REDUCE = operator("heap_all_reduce", lambda *_: None)
HEAP_REDUCE_SCATTER = operator("heap_reduce_scatter", lambda *_: None)
HEAP_ALL_GATHER = operator("heap_all_gather", lambda *_: None)
HEAP_REDUCE_SCATTER_NORM = operator("heap_reduce_scatter_norm", _fake_norm)
HEAP_LINEAR = operator("heap_linear", _fake_linear)


class _GpuMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 2,
        }


def _aligned(x: Tensor | None) -> Tensor | None:
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class HeapTransport(Transport):
    """Ranks that are threads on one GPU share a `turn`; see `taking_turns`."""

    name = "heap"

    def __init__(
        self,
        rank: int,
        world_size: int,
        device: torch.device,
        heap_size: int,
        timeout: float,
        all_gather: AllGather,
        turn: "threading.Lock | None" = None,
    ) -> None:
        super().__init__(rank, world_size, device)
        self._turn, self._has_turn = turn, False
        self.has_raised_fault = False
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
        arguments = rank, world_size, index, heap_size, timeout, _Callback(callback)
        try:
            self._call(_join, self.number, *arguments)
        except RuntimeError:
            if raised:
                raise raised[0] from None
            raise

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        """One rank at a time runs within this, but for while it waits for the others."""
        if self._turn is None or self._has_turn:
            yield
            return
        self.barrier()
        with self._turn:
            self._has_turn = True
            try:
                yield
            finally:
                self._has_turn = False
        self.barrier()

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls what may wait for the other ranks."""
        turn = self._turn if self._has_turn and not self._is_capturing() else None
        if turn is not None:
            turn.release()
        try:
            return function(*arguments)
        except RuntimeError as error:
            self.has_raised_fault |= code_of(error) == Code.GROUP_FAULT
            raise_if_out_of_memory(error)
            raise
        finally:
            if turn is not None:
                turn.acquire()
            _raise_signal()

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def leave(self) -> None:
        try:
            with contextlib.suppress(RuntimeError):  # a fault is no reason to stay
                self.synchronize()
        finally:
            self._call(_close, self.number)

    def abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed meanwhile
            _abandon(self.number)

    def synchronize(self) -> None:
        on_gpu = self.device.type == "cuda"
        stream = torch.cuda.current_stream(self.device).cuda_stream if on_gpu else None
        self._call(_synchronize, self.number, stream)

    def barrier(self) -> None:
        self.synchronize()
        self._call(_barrier, self.number)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        data, owner = c_void_p(), c_void_p()
        self.synchronize()
        described = (c_int64 * len(shape))(*shape), len(shape), DTYPES.index(dtype)
        self._call(_empty, self.number, *described, byref(data), byref(owner))
        address, size = data.value or 0, math.prod(shape) * dtype.itemsize
        on_gpu = self.device.type == "cuda"
        memory = (
            _GpuMemory(address, size) if on_gpu else (ctypes.c_char * size).from_address(address)
        )
        weakref.finalize(memory, _release, owner).atexit = False
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        if size == 0:
            return tensor.new_empty(shape)
        # Either keeps `memory` for as long as the storage lives.
        if on_gpu:
            flat = torch.as_tensor(memory, device=self.device)
        else:
            flat = torch.frombuffer(memory, dtype=torch.uint8)
        return tensor.set_(flat.untyped_storage()).resize_(shape)

    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        self._call(HEAP_ALL_REDUCE, out, x, self.number, widens)

    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        self._call(HEAP_REDUCE_SCATTER, out, x, self.number, widens)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._call(HEAP_ALL_GATHER, out, x, self.number)

    def reduce_scatter_norm(self, x: Tensor, norm: Norm) -> Normalized:
        weight, eps, residual, scheme, scale, gather, widens = norm
        args = x, _aligned(weight), eps, _aligned(residual), scheme, scale, gather
        result: Normalized = self._call(HEAP_REDUCE_SCATTER_NORM, *args, self.number, widens)
        return result

    def linear(self, product: Product) -> Tensor:
        result: Tensor = self._call(HEAP_LINEAR, *product, self.number)
        return result
