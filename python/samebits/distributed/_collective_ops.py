"""All-reduce, reduce-scatter and all-gather, and three operators that layers make of them.

Each one's backward is its transpose, so the gradient is that of the sum of all ranks' losses.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._library import call, call_below_autograd, can_read, is_traced
from ..ops._registration import Gradients
from ._checks import Member, check_tensor, checked_widens
from ._define import GROUP, define
from ._transport import DTYPES, find, gathered_shape, own_shape


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.settings = inputs
    ctx.rows = x.shape[0] if x.dim() > 0 else None


def _primitive(
    name: str,
    options: str,
    shape_of: Callable[[Tensor, int], Any],
    backward: Callable[..., Gradients],
) -> Any:
    """The operator for the transport's method of that name."""

    def fake(x: Tensor, group: int, world_size: int, *_: bool) -> Tensor:
        return x.new_empty(shape_of(x, world_size))

    def run(x: Tensor, group: int, world_size: int, *settings: bool) -> Tensor:
        out = fake(x, group, world_size)
        getattr(find(name, group), name)(out, x.contiguous(), *settings)
        return out

    return define(f"{name}(Tensor x, {GROUP}{options}) -> Tensor", run, fake, backward, _keep)


def _run(
    group: Member,
    name: str,
    op: Any,
    x: Tensor,
    out: Tensor | None,
    shape: Sequence[int],
    *options: bool,
) -> Tensor:
    """The transport writes straight into `out`, unless something has to see that write."""
    if out is not None:
        check_tensor(group, name, "out", out, shape=shape, dtypes=(x.dtype,))
    if out is None or is_traced(x, out) or not out.is_contiguous():
        result: Tensor = call(op, x, group._number, group.world_size, *options)
        return result if out is None else out.copy_(result)
    call_below_autograd(getattr(find(name, group._number), name), out, x.contiguous(), *options)
    torch.autograd.graph.increment_version(out)
    return out


def all_reduce(
    group: Member, x: Tensor, out: Tensor | None, accumulate: torch.dtype | None
) -> Tensor:
    check_tensor(group, "all_reduce", "x", x)
    widens = checked_widens("all_reduce", x, accumulate)
    return _run(group, "all_reduce", ALL_REDUCE, x, out, x.shape, widens)


def _of_all_reduce(ctx: Any, gradient: Tensor) -> Gradients:
    return ALL_REDUCE(gradient, *ctx.settings), None, None, None


ALL_REDUCE = _primitive("all_reduce", ", bool widens", lambda x, _: x.shape, _of_all_reduce)


def reduce_scatter(
    group: Member, x: Tensor, out: Tensor | None, accumulate: torch.dtype | None
) -> Tensor:
    check_tensor(group, "reduce_scatter", "x", x, least_dimensions=1)
    shape, widens = own_shape(x, group.world_size), checked_widens("reduce_scatter", x, accumulate)
    return _run(group, "reduce_scatter", REDUCE_SCATTER, x, out, shape, widens)


def _of_reduce_scatter(ctx: Any, gradient: Tensor) -> Gradients:
    return ALL_GATHER(gradient, *ctx.settings[:2]).narrow(0, 0, ctx.rows), None, None, None


REDUCE_SCATTER = _primitive("reduce_scatter", ", bool widens", own_shape, _of_reduce_scatter)


def all_gather(group: Member, x: Tensor, out: Tensor | None) -> Tensor:
    check_tensor(group, "all_gather", "x", x, least_dimensions=1, dtypes=DTYPES)
    return _run(group, "all_gather", ALL_GATHER, x, out, gathered_shape(x, group.world_size))


def _of_all_gather(ctx: Any, gradient: Tensor) -> Gradients:
    return REDUCE_SCATTER(gradient, *ctx.settings, False), None, None


ALL_GATHER = _primitive("all_gather", "", gathered_shape, _of_all_gather)


# The x that every rank has, and that each uses for a part of one loss.
REPLICATED = define(
    f"replicated(Tensor x, {GROUP}, bool widens) -> Tensor",
    lambda x, *_: x.clone(memory_format=torch.contiguous_format),
    lambda x, *_: x.new_empty(x.shape),
    _of_all_reduce,
    _keep,
)


# An all-reduce whose result every rank uses for the same loss.
SUMMED = define(
    f"summed(Tensor x, {GROUP}) -> Tensor",
    lambda x, *group: ALL_REDUCE(x, *group, False),
    lambda x, *_: x.new_empty(x.shape),
    lambda _, gradient: (gradient, None, None),
)


def _require_alike(names: str, inputs: list[Tensor], group: int, world_size: int) -> None:
    if not can_read(inputs[0]):  # a graph is being captured, and is to be no slower for this
        return
    digests = b"".join(
        hashlib.blake2b(str(x.tolist()).encode(), digest_size=8).digest() for x in inputs
    )
    own = torch.tensor([list(digests)], dtype=torch.uint8, device=inputs[0].device)
    everyone = ALL_GATHER(own, group, world_size).view(torch.int64)
    find("forward", group).synchronize()
    first, *others = everyone.tolist()
    for rank, theirs in enumerate(others, 1):
        for name, a, b in zip(names.split(), first, theirs, strict=True):
            if a != b and name == "weights":
                raise RuntimeError(
                    f"forward: the weights that every rank has differ on ranks 0 and {rank}. "
                    "torch.nn.utils.clip_grad_norm_ does that, since it gives each rank another "
                    "norm: use samebits.clip_grad_norm_, and load the weights again. So does a "
                    "head or a token that each rank has initialized at random: load one rank's"
                )
            if a != b:
                raise RuntimeError(
                    f"forward: ranks 0 and {rank} were given different {name}. Every rank of a "
                    "model takes the same inputs; to sample, give all the same seed"
                )


# Raises on every rank unless all have the same integers in each tensor. A name is one word.
REQUIRE_ALIKE = define(
    f"require_alike(str names, Tensor[] inputs, {GROUP}) -> ()", _require_alike, lambda *_: None
)
