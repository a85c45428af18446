"""A rank's handle on a group, and its collectives."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops._autocast import autocast
from ..ops._library import FLOATS, call, call_below_autograd, is_traced
from ..ops._norms import add_rms_norm, rms_norm
from ..ops._quantize import Quant, quantize, scheme_of
from ..ops._quantized import NUMBERS, SHARING, Quantized, unpacked
from . import _collective_ops as collectives
from ._connect import Device, connect, default_process_group
from ._heap import DTYPES
from ._transport import Transport, find, gathered_shape, own_shape


@dataclasses.dataclass(frozen=True)
class GraphCapture:
    """What `Group.graph_capture` yields. `stream` is None on the CPU."""

    stream: torch.cuda.Stream | None


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _widens(op: str, x: Tensor, accumulate: torch.dtype | None) -> bool:
    if accumulate not in (None, x.dtype, torch.float32):
        raise RuntimeError(f"{op}: accumulate={accumulate}; expected torch.float32, or x's type")
    return accumulate == torch.float32 and x.dtype != torch.float32


class Group:
    """The ranks of a `torch.distributed` process group, by default all. Every rank makes one, and
    then makes the same calls in the same order. Sums follow the tree over ranks, so their bits do
    not depend on the rank, the message, the order of arrival or the transport.

    `device` is by default the current GPU if the process group has NCCL, and else the CPU.
    `transport` is "heap" for up to 16 ranks on one machine, "distributed" for others, or "auto".
    `heap_size` is the bytes that each rank sets aside; a larger message goes in pieces.

    If a rank is later than `timeout` seconds, dies, leaves or asks for something else, the call's
    result is NaN. It, or else `synchronize`, and every later call raise an error naming that rank.
    """

    rank: int
    world_size: int
    device: torch.device
    #: "heap" or "distributed".
    transport: str

    def __init__(
        self,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        device: Device | None = None,
        transport: str = "auto",
        heap_size: int = 1 << 28,
        timeout: float = 600.0,
    ) -> None:
        if process_group is None:
            process_group = default_process_group()
        self._start(connect(process_group, device, transport, heap_size, timeout), process_group)

    def _start(self, transport: Transport, process_group: "dist.ProcessGroup | None") -> None:
        self.rank, self.world_size = transport.rank, transport.world_size
        self.device, self.transport = transport.device, transport.name
        self._number, self._process_group = transport.number, process_group
        self._close = weakref.finalize(self, transport.close)

    def __repr__(self) -> str:
        return (
            f"Group(rank={self.rank}, world_size={self.world_size}, "
            f"device={str(self.device)!r}, transport={self.transport!r})"
        )

    def __deepcopy__(self, memo: object) -> "Group":
        """A copy of a module has the same group."""
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a Group cannot be pickled; make one in each process")

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._close.alive:
            find("close", self._number).abandon()
        self.close()

    def close(self) -> None:
        """Waits for this rank's work, and leaves. A graph that has its collectives must not be
        replayed afterwards."""
        self._close()

    def synchronize(self) -> None:
        """Waits for this rank's collectives and the current stream, and raises if one gave up."""
        find("synchronize", self._number).synchronize()

    def barrier(self) -> None:
        """`synchronize`, and then waits for every other rank to have done so."""
        find("barrier", self._number).barrier()

    def empty(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        """A tensor in the heap, which peers read where it lies. Every rank calls this together.
        These have three quarters of `heap_size`, and their room is never used again."""
        sizes = [shape] if isinstance(shape, int) else list(shape)
        if dtype not in DTYPES or not all(isinstance(n, int) and 0 <= n < 1 << 63 for n in sizes):
            raise RuntimeError(
                f"empty: {dtype} of shape {sizes}; expected sizes, and one of {DTYPES}"
            )
        return find("empty", self._number).empty(sizes, dtype)

    @contextlib.contextmanager
    def graph_capture(self) -> Iterator[GraphCapture]:
        """A block with a stream of its own, on which to warm up and capture CUDA graphs. Every rank
        enters it. Ranks that are threads take turns in it, since PyTorch captures one at a time."""
        transport = find("graph_capture", self._number)
        if self.device.type != "cuda":
            yield GraphCapture(None)
            return
        before, stream = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        stream.wait_stream(before)
        with transport.taking_turns(), torch.cuda.stream(stream):
            yield GraphCapture(stream)
        before.wait_stream(stream)

    def all_reduce(
        self, x: Tensor, *, out: Tensor | None = None, accumulate: torch.dtype | None = None
    ) -> Tensor:
        """The sum of every rank's x. `out` may be x. With `accumulate=torch.float32` the tree is in
        fp32 and is rounded once."""
        self._check("all_reduce", "x", x)
        widens = _widens("all_reduce", x, accumulate)
        return self._run("all_reduce", collectives.ALL_REDUCE, x, out, x.shape, widens)

    def reduce_scatter(
        self, x: Tensor, *, out: Tensor | None = None, accumulate: torch.dtype | None = None
    ) -> Tensor:
        """This rank's rows of `all_reduce(x)`, once that is padded with zeros to a multiple of the
        world. `out` may be this rank's rows of x."""
        self._check("reduce_scatter", "x", x, least_dimensions=1)
        shape, widens = own_shape(x, self.world_size), _widens("reduce_scatter", x, accumulate)
        return self._run("reduce_scatter", collectives.REDUCE_SCATTER, x, out, shape, widens)

    def reduce_scatter_tensor(self, output: Tensor, input: Tensor) -> Tensor:
        """`reduce_scatter` into `output`. As in `torch.distributed`, `input` has the ranks' parts
        one after another, or stacked."""
        if input.numel() == output.numel() * self.world_size:
            rows = output if output.dim() > 0 else output[None]
            self.reduce_scatter(input.reshape(gathered_shape(rows, self.world_size)), out=rows)
            return output
        return self.reduce_scatter(input, out=output)

    def all_gather(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Every rank's rows, in the order of the ranks. x may also be `torch.float8_e4m3fn` or
        `torch.uint8`, and may be this rank's rows of `out`."""
        self._check("all_gather", "x", x, least_dimensions=1, dtypes=DTYPES)
        shape = gathered_shape(x, self.world_size)
        return self._run("all_gather", collectives.ALL_GATHER, x, out, shape)

    def reduce_scatter_norm(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        *,
        residual: Tensor | None = None,
        quant: Quant | None = None,
        gather: bool = False,
        accumulate: torch.dtype | None = None,
    ) -> Any:
        """`rms_norm(reduce_scatter(x) + residual, weight, eps, quant=quant)`, in one kernel.

        With `gather`, it has x's rows in place of this rank's. `residual` is this rank's rows; with
        one, the result is a pair whose second is the new residual.
        """
        op = "reduce_scatter_norm"
        self._check(op, "x", x, least_dimensions=2)
        self._check_norm(op, x, weight, eps, residual)
        widens = _widens(op, x, accumulate)
        scheme, scale = (None, None) if quant is None else scheme_of(op, quant)
        if scale is not None:
            self._check(op, "quant", scale, dtypes=(torch.float32,))
            if scale.numel() != 1:
                raise RuntimeError(f"{op}: quant has shape {list(scale.shape)}; expected one value")
        is_mixed = residual is not None and residual.dtype != x.dtype
        if is_mixed or _needs_gradient(x, weight, residual):
            summed = self.reduce_scatter(x, accumulate=accumulate)
            y, total = self._norm_in_steps(
                summed, weight, eps, residual, len(x) if gather else None
            )
            y = y if quant is None else quantize(y, quant)
            return y if residual is None else (y, total)
        number = None if scheme is None else NUMBERS[scheme]
        settings = weight, eps, residual, number, scale, gather, widens
        data, scales, total = call(
            collectives.REDUCE_SCATTER_NORM, x, self._number, self.world_size, *settings
        )
        if scheme is not None:
            data = Quantized(data, scales if scale is None else scale, scheme, x.dtype)
        return data if residual is None else (data, total)

    def linear_all_reduce(
        self,
        x: Tensor | Quantized,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        shards: int,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """One rank's `samebits.linear(..., shards=shards)`, from each rank's slice of K.

        `shards` is that of the whole layer. Every rank passes the whole bias, and it is added once.
        The gradients are those of the undivided layer, if every rank computes the same loss.
        """
        return self._linear(False, x, weight, bias, shards, out_dtype)

    def linear_reduce_scatter(
        self,
        x: Tensor | Quantized,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        shards: int,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """This rank's rows of `linear_all_reduce`, padded with zeros as by `reduce_scatter`."""
        return self._linear(True, x, weight, bias, shards, out_dtype)

    def _linear(
        self,
        scatters: bool,
        x: Tensor | Quantized,
        weight: Tensor | Quantized,
        bias: Tensor | None,
        shards: int,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        op = "linear_reduce_scatter" if scatters else "linear_all_reduce"
        if isinstance(x, Quantized) and not isinstance(weight, Quantized):
            raise RuntimeError(f"{op}: x is quantized and weight is not")
        x, weight, bias = autocast(x, weight, bias)
        left, right = unpacked(x), unpacked(weight)
        self._check(op, "x", left[0], least_dimensions=1 + scatters, dtypes=DTYPES[:4])
        self._check(op, "weight", right[0], least_dimensions=2, dtypes=DTYPES[:4])
        if bias is not None:
            self._check(op, "bias", bias, shape=weight.shape[:1])
        if isinstance(weight, Quantized) and self.world_size > 1:
            of_x = SHARING[x.scheme][1] if isinstance(x, Quantized) else 128
            group = SHARING[weight.scheme][1] or of_x or 1
            if x.shape[-1] % group != 0:
                raise RuntimeError(
                    f"{op}: {self.world_size} ranks cut K={x.shape[-1] * self.world_size} "
                    f"inside a group of {group} that shares a scale"
                )
        settings = bias, shards, out_dtype or x.dtype, scatters, self._number, self.world_size
        result: Tensor = call(collectives.LINEAR, *left, *right, *settings)
        return result

    def _norm_in_steps(
        self,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        residual: Tensor | None,
        rows: int | None,
    ) -> tuple[Any, Tensor | None]:
        if residual is None:
            y, total = rms_norm(x, weight, eps), None
        else:
            y, total = add_rms_norm(x, residual, weight, eps)
        return y if rows is None else self.all_gather(y).narrow(0, 0, rows), total

    def _check(
        self,
        op: str,
        name: str,
        x: Tensor,
        *,
        least_dimensions: int = 0,
        shape: Sequence[int] | None = None,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
    ) -> None:
        """Before anything is sent, so that the rank stays in step."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name} is a {type(x).__name__}; expected a tensor")
        if x.device != self.device:
            raise RuntimeError(f"{op}: {name} is on {x.device}, but the group is on {self.device}")
        if x.dtype not in dtypes:
            raise RuntimeError(
                f"{op}: {name} is {x.dtype}; expected {' or '.join(map(str, dtypes))}"
            )
        if x.dim() < least_dimensions or (shape is not None and list(x.shape) != list(shape)):
            expected = f"{least_dimensions} or more dimensions" if shape is None else list(shape)
            raise RuntimeError(f"{op}: {name} has shape {list(x.shape)}; expected {expected}")

    def _check_norm(
        self, op: str, x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None
    ) -> None:
        if weight is not None:
            self._check(op, "weight", weight, shape=x.shape[-1:])
        if residual is not None:
            self._check(op, "residual", residual, shape=own_shape(x, self.world_size))
        if not 0 <= eps <= torch.finfo(torch.float32).max:
            raise RuntimeError(f"{op}: eps={eps}; it must be at least 0, and finite in fp32")

    def _run(
        self,
        name: str,
        op: Any,
        x: Tensor,
        out: Tensor | None,
        shape: Sequence[int],
        *options: bool,
    ) -> Tensor:
        if out is not None:
            self._check(name, "out", out, shape=shape, dtypes=(x.dtype,))
        if out is None or is_traced(x, out) or not out.is_contiguous():
            result: Tensor = call(op, x, self._number, self.world_size, *options)
            return result if out is None else out.copy_(result)
        call_below_autograd(getattr(find(name, self._number), name), out, x.contiguous(), *options)
        torch.autograd.graph.increment_version(out)
        return out
