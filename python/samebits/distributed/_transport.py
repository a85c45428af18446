"""What a group needs of the way that its bytes travel."""

import abc
import contextlib
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops._library import FLOATS
from ..ops._quantize import quantized_like

#: What can travel, in the order of samebits::DType.
DTYPES = (*FLOATS, torch.float8_e4m3fn, torch.uint8)

#: The data, the scale and x + residual. Those that there are not, or that were given, are empty.
Normalized = tuple[Tensor, Tensor, Tensor]

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

# The compiler treats 0 and 1 as special, and would compile a function again for them.
_numbers = itertools.count(2)
_open: weakref.WeakValueDictionary[int, "Transport"] = weakref.WeakValueDictionary()


class Norm(NamedTuple):
    """The arguments of `reduce_scatter_norm` that follow x."""

    weight: Tensor | None
    eps: float
    residual: Tensor | None
    scheme: int | None
    scale: Tensor | None
    gather: bool
    widens: bool

    def empty_results(self, x: Tensor, world_size: int) -> Normalized:
        own = own_shape(x, world_size)
        plain = x.new_empty(x.shape if self.gather else own)
        total = x.new_empty([0] if self.residual is None else own)
        if self.scheme is None:
            return plain, x.new_empty(0, dtype=torch.float32), total
        return *quantized_like(plain, self.scheme), total


class Product(NamedTuple):
    """The arguments of a linear layer whose K the ranks divide. A plain operand has no scale."""

    x: Tensor
    x_scale: Tensor | None
    x_scheme: int
    weight: Tensor
    weight_scale: Tensor | None
    weight_scheme: int
    bias: Tensor | None
    shards: int
    out_dtype: torch.dtype
    scatters: bool

    @property
    def op(self) -> str:
        return "linear_reduce_scatter" if self.scatters else "linear_all_reduce"

    def empty_result(self, world_size: int) -> Tensor:
        shape = own_shape(self.x, world_size) if self.scatters else self.x.shape
        return self.x.new_empty((*shape[:-1], self.weight.shape[0]), dtype=self.out_dtype)


class Primitives(abc.ABC):
    """Tensors are contiguous and on the device, and their shapes and types have been checked."""

    @abc.abstractmethod
    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None: ...

    @abc.abstractmethod
    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None: ...

    @abc.abstractmethod
    def all_gather(self, out: Tensor, x: Tensor) -> None: ...


class Transport(Primitives):
    """A rank's connection to the others. A call of a primitive is a collective of its own."""

    name: str

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        #: An operator's argument cannot be an object.
        self.number = next(_numbers)
        _open[self.number] = self

    def close(self) -> None:
        _open.pop(self.number, None)
        self.leave()

    def one_collective(
        self, request: str, outputs: list[Tensor]
    ) -> contextlib.AbstractContextManager[Primitives]:
        """Primitives for the steps of one operation, which every rank describes by the same
        `request`. The body adds its results to `outputs`, for a fault to spoil."""
        return contextlib.nullcontext(self)

    def fused_norm(self, x: Tensor, norm: Norm) -> Normalized | None:
        """None if the transport has no kernel for this, and then the steps run."""
        return None

    def fused_linear(self, product: Product) -> Tensor | None:
        """As `fused_norm`. Its tensors may have any strides, and the kernel checks their shapes."""
        return None

    def taking_turns(self) -> contextlib.AbstractContextManager[None]:
        """Within it, no other rank of this process disturbs the capture of a graph."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def leave(self) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None:
        """Tells the others that this rank has failed. Any thread may call it."""

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    @abc.abstractmethod
    def barrier(self) -> None: ...

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


def find(op: str, number: int) -> Transport:
    transport = _open.get(number)
    if transport is None:
        raise RuntimeError(f"{op}: the group is closed")
    return transport


def describe(op: str, shape: Sequence[int], dtype: torch.dtype, widens: bool = False) -> str:
    """A request, as the ranks compare it and as an error quotes it."""
    return f"{op} of {_NAMES.get(dtype, dtype)} {list(shape)}" + ", summed in fp32" * widens


def own_shape(x: Tensor, world_size: int) -> list[int]:
    """Of a rank's rows of x."""
    return [(x.shape[0] + world_size - 1) // world_size, *x.shape[1:]]


def gathered_shape(x: Tensor, world_size: int) -> list[int]:
    return [x.shape[0] * world_size, *x.shape[1:]]
