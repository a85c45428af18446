"""A rank's handle on a group, and its collectives."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops._quantize import Quant
from ..ops._quantized import Quantized
from ._collective_ops import all_gather, all_reduce, reduce_scatter
from ._connect import Device, connect, default_process_group
from ._fused_norm import reduce_scatter_norm
from ._parallel_linear import parallel_linear
from ._transport import DTYPES, Transport, find, gathered_shape


@dataclasses.dataclass(frozen=True)
class GraphCapture:
    """What `Group.graph_capture` yields. `stream` is None on the CPU."""

    stream: torch.cuda.Stream | None


class Group:
    """Deterministic collectives over a `torch.distributed` process group, by default all ranks.

    Every rank makes a Group, and then makes the same calls in the same order. Sums are in a fixed
    order, so their bits do not depend on the rank, the message's size, timing or the transport.

    `device` is by default the current GPU if the process group has NCCL, and else the CPU.
    `transport` is "heap" for up to 16 ranks on one machine, "distributed" for others, or "auto".
    `heap_size` is the bytes that each rank sets aside; a larger message goes in pieces.

    If a rank is later than `timeout` seconds, dies, leaves or makes a different call, the result
    is NaN. That call or the next `synchronize` raises an error that names the rank, and so does
    every later call.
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
        """Allocates a tensor in the symmetric heap, which collectives read without copying it.

        Every rank calls this together. Three quarters of `heap_size` is set aside for such tensors,
        and their memory is not reused when they are freed.
        """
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
        return all_reduce(self, x, out, accumulate)

    def reduce_scatter(
        self, x: Tensor, *, out: Tensor | None = None, accumulate: torch.dtype | None = None
    ) -> Tensor:
        """This rank's rows of `all_reduce(x)`, once that is padded with zeros to a multiple of the
        world. `out` may be this rank's rows of x."""
        return reduce_scatter(self, x, out, accumulate)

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
        return all_gather(self, x, out)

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

        The result has this rank's rows, or with `gather` all rows. `residual` has this rank's rows.
        If it is given, the result is a pair: the norm, and the new residual.
        """
        return reduce_scatter_norm(self, x, weight, eps, residual, quant, gather, accumulate)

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
        return parallel_linear(self, x, weight, bias, shards, out_dtype, scatters=False)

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
        return parallel_linear(self, x, weight, bias, shards, out_dtype, scatters=True)
