"""The transport between machines: all-to-all, the local tree, then all-gather."""

import contextlib
import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..ops._matmul import LINEAR, LINEAR_QUANTIZED
from ..ops._norms import ADD_RMS_NORM, ADD_RMS_NORM_QUANTIZED, RMS_NORM, RMS_NORM_QUANTIZED
from ..ops._quantize import QUANTIZE
from ..ops._quantized import SCHEMES, SHARING
from ..ops._registration import operator
from ._heap import shards_per_rank
from ._mesh import Mesh
from ._monitor import FAILED, INTERRUPTED, Monitor, Progress
from ._nccl import NcclWire, loaded_nccl
from ._rendezvous import StoreRendezvous
from ._transport import Norm, Normalized, Product, Transport, own_shape
from ._wire import GlooWire, Wire

# All ranks' bytes together, up to which each rank sums everything.
_ONE_SHOT_BYTES = 256 << 10
_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

SUM_PARTS = operator("sum_parts", lambda *_: None)


def _bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor, which may have any stride if it has one element."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _request(op: str, shape: Sequence[int], dtype: torch.dtype, widens: bool = False) -> str:
    return f"{op} of {_NAMES.get(dtype, dtype)} {list(shape)}" + ", summed in fp32" * widens


@functools.lru_cache(4096)
def _digest(request: str) -> int:
    return int.from_bytes(hashlib.blake2b(request.encode(), digest_size=7).digest(), "little")


class _Ledger:
    """A rank's progress, kept where its transfers run so that a graph's replay counts too."""

    def __init__(self, world_size: int, device: torch.device) -> None:
        pinned = device.type == "cuda"
        # As in Progress: entered, finished, is_broken, and then the requests.
        self._entries = torch.zeros(3 + world_size, dtype=torch.int64, device=device)
        self._shown = torch.zeros(
            3 + world_size, dtype=torch.int64, device="cpu", pin_memory=pinned
        )
        self._given_up = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=pinned)
        self._is_broken = torch.zeros((), dtype=torch.bool, device=device)

    def _show(self) -> None:
        self._shown.copy_(self._entries, non_blocking=True)

    def read(self) -> Progress:
        entered, finished, is_broken, *requests = self._shown.tolist()
        return Progress(entered, finished, is_broken != 0, requests)

    def give_up(self) -> None:
        self._given_up.fill_(True)

    def enter(self) -> None:
        self._entries[0].add_(1)
        self._show()

    def compare(self, requests: Tensor) -> None:
        kept = self._entries[3:]
        torch.where(self._is_broken, kept, requests, out=kept)
        self._is_broken.logical_or_((kept != kept[0]).any())
        self._show()

    def _notice_giving_up(self) -> Tensor:
        is_broken = self._is_broken
        return is_broken.logical_or_(self._given_up.to(is_broken.device, non_blocking=True))

    def confirm(self, all_gather: Callable[[Tensor], Tensor]) -> None:
        """Each rank vouches, with the number of the call, for all that it has sent."""
        call = self._entries[:1]
        vouched = all_gather(call.masked_fill(self._notice_giving_up(), 0))
        self._is_broken.logical_or_((vouched != call).any())

    def finish(self, outputs: Sequence[Tensor]) -> None:
        is_broken = self._notice_giving_up()
        for output in outputs if is_broken.is_cuda or is_broken.item() else ():
            nan = 0xFF if output.dtype == torch.uint8 else (1 << 8 * output.element_size() - 1) - 1
            output.view(_INTEGERS[output.element_size()]).masked_fill_(is_broken, nan)
        self._entries[1].add_(1)
        self._entries[2].copy_(is_broken)
        self._show()


def _open_wire(
    rendezvous: StoreRendezvous, device: torch.device, timeout: float, nccl: bool
) -> Wire:
    library = loaded_nccl() if nccl else None
    if all(rendezvous.all_gather(b"nccl" * (library is not None))) and library is not None:
        return NcclWire(library, rendezvous, device)
    return GlooWire(rendezvous, timeout)


class DistributedTransport(Transport):
    name = "distributed"

    def __init__(
        self, rendezvous: StoreRendezvous, device: torch.device, timeout: float, nccl: bool
    ) -> None:
        super().__init__(rendezvous.rank, rendezvous.world_size, device)
        self._process = os.getpid()
        self._calls = threading.Lock()
        self._last_call: torch.cuda.Event | None = None
        with contextlib.ExitStack() as undo:
            mesh = undo.enter_context(contextlib.closing(Mesh(rendezvous, timeout)))
            self._wire = wire = _open_wire(rendezvous, device, timeout, nccl)
            undo.callback(wire.close)
            undo.callback(wire.abort)
            with torch.inference_mode(False):
                self._ledger = ledger = _Ledger(
                    self.world_size, torch.device("cpu") if wire.waits_on_host else device
                )
            # NCCL connects, on the host, at a transfer's first use; and a kernel's first use could
            # wait for a transfer that never ends.
            own = torch.zeros(self.world_size, dtype=torch.int64, device=device)
            wire.all_to_all(_bytes(torch.empty_like(own)), _bytes(own))
            wire.all_gather(_bytes(torch.empty_like(own)), _bytes(own[:1]))

            def give_up() -> None:
                ledger.give_up()
                wire.abort()

            self._monitor = Monitor(mesh, self.rank, self.world_size, timeout, ledger.read, give_up)
            undo.callback(self._monitor.stop)
            self.barrier()
            undo.pop_all()

    def _raise_fault(self, op: str) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{op}: the group belongs to the process that this one was forked from"
            )
        progress = self._ledger.read()
        if self._monitor.fault is None and (progress.is_broken or len(set(progress.requests)) > 1):
            self._monitor.await_fault("another rank has given up, or asked for something else")
        if (fault := self._monitor.fault) is not None:
            raise RuntimeError(f"{op}: {fault}; the group cannot be used again") from None

    @contextlib.contextmanager
    def _watched(self, op: str) -> Iterator[None]:
        """Whatever goes wrong halfway leaves this rank out of step."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.abandon()
            raise
        except RuntimeError as error:
            self._monitor.await_fault(f"rank {self.rank} {FAILED}: {str(error).splitlines()[0]}")
            self._raise_fault(op)
        except BaseException:
            self._monitor.declare(f"rank {self.rank} {INTERRUPTED}")
            raise

    @contextlib.contextmanager
    def _call(self, request: str) -> Iterator[list[Tensor]]:
        """Compares the ranks' requests first. The body lists the tensors that a fault spoils."""
        op = request.split()[0]
        is_alone = self._calls.acquire(blocking=False)
        outputs: list[Tensor] = []
        with contextlib.ExitStack() as stack:
            if is_alone:
                stack.callback(self._calls.release)
            else:
                self._monitor.declare(f"rank {self.rank} ran two collectives of one group at once")
            self._raise_fault(op)
            stack.enter_context(self._in_order())
            self._ledger.enter()
            stack.callback(self._ledger.finish, outputs)
            stack.enter_context(self._watched(op))
            self._agree(request)
            yield outputs
            # NCCL's kernels go on after an abort, and send whatever they have.
            if not self._wire.waits_on_host:
                self._ledger.confirm(self._gather_word)

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """After the last call, whatever its stream was."""
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        if self._last_call is not None:
            stream.wait_event(self._last_call)
        yield
        self._last_call = stream.record_event()

    def _agree(self, request: str) -> None:
        digest = _digest(request)
        self._monitor.requests[digest] = request
        device = "cpu" if self._wire.waits_on_host else self.device
        own = torch.full((1,), digest, dtype=torch.int64, device=device)
        self._ledger.compare(self._gather_word(own))
        if self._wire.waits_on_host:  # Gloo would end the process over unequal sizes
            self._raise_fault(request.split()[0])

    def _gather_word(self, own: Tensor) -> Tensor:
        return self._gathered(own, self.world_size)

    def _gather(self, out: Tensor, x: Tensor) -> None:
        """`out` may end before the last ranks' parts do."""
        if x.numel() == 0:
            return
        is_whole = out.numel() == x.numel() * self.world_size
        whole = out if is_whole else x.new_empty(x.numel() * self.world_size)
        self._wire.all_gather(_bytes(whole), _bytes(x))
        if not is_whole:
            out.view(-1).copy_(whole[: out.numel()])

    def _scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        """`out` is this rank's part of the sum of x, which is padded with zeros to whole parts."""
        if out.numel() == 0:
            return
        sent = x.view(-1)
        if padding := out.numel() * self.world_size - x.numel():
            sent = torch.nn.functional.pad(sent, (0, padding))
        parts = x.new_empty((self.world_size, *out.shape))
        self._wire.all_to_all(_bytes(parts), _bytes(sent))
        SUM_PARTS(out, parts, widens)

    def _reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        if x.nbytes * self.world_size <= _ONE_SHOT_BYTES:
            parts = x.new_empty((self.world_size, *x.shape))
            self._gather(parts, x)
            SUM_PARTS(out.view(-1), parts.view(self.world_size, x.numel()), widens)
        else:
            part = x.new_empty(own_shape(x.view(-1), self.world_size))
            self._scatter(part, x, widens)
            self._gather(out, part)

    def all_reduce(self, out: Tensor, x: Tensor, widens: bool) -> None:
        with self._call(_request("all_reduce", x.shape, x.dtype, widens)) as outputs:
            outputs.append(out)
            self._reduce(out, x, widens)

    def reduce_scatter(self, out: Tensor, x: Tensor, widens: bool) -> None:
        with self._call(_request("reduce_scatter", x.shape, x.dtype, widens)) as outputs:
            outputs.append(out)
            self._scatter(out, x, widens)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        with self._call(_request("all_gather", x.shape, x.dtype)) as outputs:
            outputs.append(out)
            self._gather(out, x)

    def reduce_scatter_norm(self, x: Tensor, norm: Norm) -> Normalized:
        weight, eps, residual, scheme, scale, gather, widens = norm
        request = _request("reduce_scatter_norm", x.shape, x.dtype, widens)
        request += ", with a residual" * (residual is not None)
        request += "" if scheme is None else f', as "{SCHEMES[scheme]}"'
        # A scale that rows of two ranks share can only be computed from all rows.
        is_last = (
            gather and scheme is not None and scale is None and SHARING[SCHEMES[scheme]][0] != 1
        )
        with self._call(request + ", gathered" * gather) as outputs:
            rows = x.new_empty(own_shape(x, self.world_size))
            self._scatter(rows, x, widens)
            data, scales, total = _normalize(
                rows, weight, eps, residual, None if is_last else scheme, scale
            )
            if gather:
                data = self._gathered(data, len(x))
            if is_last:
                data, scales = QUANTIZE(data, scheme, None)
            elif gather and scheme is not None and scale is None:
                scales = self._gathered(scales, len(x))
            outputs += data, scales, total
        return data, scales, total

    def linear(self, product: Product) -> Tensor:
        p, k = product, product.x.shape[-1] * self.world_size
        settings = shards_per_rank(k, p.shards, self.world_size), p.out_dtype
        bias = p.bias if self.rank == 0 else None
        if p.weight_scale is None:
            partial = LINEAR(p.x, p.weight, bias, *settings)
        else:
            partial = LINEAR_QUANTIZED(*p[:6], bias, *settings)
        request = _request(p.op, partial.shape, p.out_dtype) + f", K={k}, shards={p.shards}"
        request += "" if p.weight_scale is None else f', a "{SCHEMES[p.weight_scheme]}" weight'
        out = partial.new_empty(own_shape(partial, self.world_size)) if p.scatters else partial
        with self._call(request + ", with a bias" * (p.bias is not None)) as outputs:
            outputs.append(out)
            (self._scatter if p.scatters else self._reduce)(out, partial, False)
        result: Tensor = out
        return result

    def _gathered(self, own: Tensor, rows: int) -> Tensor:
        out = own.new_empty((rows, *own.shape[1:]))
        self._gather(out, own)
        return out

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._meet(_request("empty", shape, dtype))
        return torch.empty(shape, dtype=dtype, device=self.device)

    def barrier(self) -> None:
        self._meet("barrier")

    def _meet(self, request: str) -> None:
        with self._call(request):
            pass
        self._wait(request.split()[0])

    def synchronize(self) -> None:
        self._wait("synchronize")

    def _wait(self, op: str) -> None:
        if self.device.type == "cuda" and os.getpid() == self._process:
            pending = torch.cuda.current_stream(self.device), self._last_call
            start = time.monotonic()
            with self._watched(op):
                while not all(work is None or work.query() for work in pending):
                    time.sleep(min((time.monotonic() - start) / 64, 0.001))
        self._raise_fault(op)

    def abandon(self) -> None:
        self._monitor.declare(f"rank {self.rank} {FAILED}")

    def leave(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            with contextlib.suppress(RuntimeError):  # a fault is no reason to stay
                self.synchronize()
        finally:
            self._monitor.stop()
            self._wire.close()


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    scheme: int | None,
    scale: Tensor | None,
) -> Normalized:
    no_scale, no_total = x.new_empty(0, dtype=torch.float32), x.new_empty(0)
    if scheme is None and residual is None:
        return RMS_NORM(x, weight, eps), no_scale, no_total
    if scheme is None:
        data, total = ADD_RMS_NORM(x, residual, weight, eps)
        return data, no_scale, total
    if residual is None:
        data, scales = RMS_NORM_QUANTIZED(x, weight, eps, scheme, scale)
        return data, scales, no_total
    result: Normalized = ADD_RMS_NORM_QUANTIZED(x, residual, weight, eps, scheme, scale)
    return result
