"""The transport over the symmetric heap, which the C++ library runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._errors import Code, code_of, raise_if_out_of_memory
from ..ops._host import host_function
from ..ops._registration import operator
from . import _heap_ctypes as native
from ._transport import Norm, Normalized, Product, Transport, find

_close = host_function("close")
_abandon = host_function("abandon")
_synchronize = host_function("synchronize")
_barrier = host_function("barrier")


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
        all_gather: native.AllGather,
        turn: "threading.Lock | None" = None,
    ) -> None:
        super().__init__(rank, world_size, device)
        self._turn, self._has_turn = turn, False
        self.has_raised_fault = False
        self._call(
            native.join, self.number, rank, world_size, device, heap_size, timeout, all_gather
        )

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
            native.raise_signal()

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
        stream = torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0
        self._call(_synchronize, self.number, stream)

    def barrier(self) -> None:
        self.synchronize()
        self._call(_barrier, self.number)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.synchronize()
        address, owner = self._call(native.allocate, self.number, shape, dtype)
        return native.as_tensor(address, owner, shape, dtype, self.device)

    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        self._call(HEAP_ALL_REDUCE, out, x, self.number, widens)

    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        self._call(HEAP_REDUCE_SCATTER, out, x, self.number, widens)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._call(HEAP_ALL_GATHER, out, x, self.number)

    def fused_norm(self, x: Tensor, norm: Norm) -> Normalized:
        weight, eps, residual, scheme, scale, gather, widens = norm
        args = x, _aligned(weight), eps, _aligned(residual), scheme, scale, gather
        result: Normalized = self._call(HEAP_REDUCE_SCATTER_NORM, *args, self.number, widens)
        return result

    def fused_linear(self, product: Product) -> Tensor:
        result: Tensor = self._call(HEAP_LINEAR, *product, self.number)
        return result
