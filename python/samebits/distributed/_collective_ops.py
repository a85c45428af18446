"""The collectives as operators, over either transport: for gradients and for the compiler.

They are marked as having an ordered effect. The compiler would otherwise be free to reorder, merge
or drop them, and could do so differently on each rank.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import keep_in_order
from ..ops._library import call_below_autograd, can_read
from ..ops._matmul import keep_weight, linear_gradients, quantized_linear_gradients
from ..ops._registration import on_one_device
from ._transport import Norm, Normalized, Product, find, gathered_shape, own_shape

_library = torch.library.Library("samebits", "FRAGMENT")
_GROUP = "SymInt group, SymInt world_size"


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, functools.partial(call_below_autograd, run), "CompositeExplicitAutograd")
    op = getattr(torch.ops.samebits, name).default
    torch.library.register_fake(op, on_one_device(op, fake), lib=_library)
    keep_in_order(_library, op)
    return op


def _simple(name: str, options: str, shape_of: Callable[[Tensor, int], Any]) -> Any:
    def fake(x: Tensor, group: int, world_size: int, *_: bool) -> Tensor:
        return x.new_empty(shape_of(x, world_size))

    def run(x: Tensor, group: int, world_size: int, *settings: bool) -> Tensor:
        out = fake(x, group, world_size)
        getattr(find(name, group), name)(out, x.contiguous(), *settings)
        return out

    return _define(f"{name}(Tensor x, {_GROUP}{options}) -> Tensor", run, fake)


ALL_REDUCE = _simple("all_reduce", ", bool widens", lambda x, _: x.shape)
REDUCE_SCATTER = _simple("reduce_scatter", ", bool widens", own_shape)
ALL_GATHER = _simple("all_gather", "", gathered_shape)


def _norm(x: Tensor, group: int, world_size: int, *settings: Any) -> Normalized:
    return find("reduce_scatter_norm", group).reduce_scatter_norm(x.contiguous(), Norm(*settings))


def _fake_norm(x: Tensor, group: int, world_size: int, *settings: Any) -> Normalized:
    return Norm(*settings).empty_results(x, world_size)


# It has no gradient: where one is needed, Group runs the steps, which have the same bits.
REDUCE_SCATTER_NORM = _define(
    f"reduce_scatter_norm(Tensor x, {_GROUP}, Tensor? weight, float eps, Tensor? residual, "
    "int? scheme, Tensor? scale, bool gather, bool widens) -> (Tensor, Tensor, Tensor)",
    _norm,
    _fake_norm,
)


def _linear(*arguments: Any) -> Tensor:
    product, group = Product(*arguments[:-2]), arguments[-2]
    return find(product.op, group).linear(product)


def _fake_linear(*arguments: Any) -> Tensor:
    return Product(*arguments[:-2]).empty_result(arguments[-1])


LINEAR = _define(
    "parallel_linear(Tensor x, Tensor? x_scale, int x_scheme, Tensor weight, Tensor? weight_scale, "
    f"int weight_scheme, Tensor? bias, int shards, ScalarType out_dtype, bool scatters, {_GROUP}) "
    "-> Tensor",
    _linear,
    _fake_linear,
)


# The x that every rank has, and that each uses for a part of one loss.
REPLICATED = _define(
    f"replicated(Tensor x, {_GROUP}) -> Tensor",
    lambda x, *_: x.clone(memory_format=torch.contiguous_format),
    lambda x, *_: x.new_empty(x.shape),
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
            if a != b:
                raise RuntimeError(
                    f"forward: ranks 0 and {rank} were given different {name}. Every rank of a "
                    "model takes the same inputs; to sample, give all the same seed"
                )


# Raises on every rank unless all have the same integers in each tensor. A name is one word.
REQUIRE_ALIKE = _define(
    f"require_alike(str names, Tensor[] inputs, {_GROUP}) -> ()", _require_alike, lambda *_: None
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.settings = inputs
    ctx.rows = x.shape[0] if x.dim() > 0 else None


# Each is the transpose of its operator, so the gradient is that of the sum of all ranks' losses.
def _of_all_reduce(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return ALL_REDUCE(gradient, *ctx.settings), None, None, None


def _of_reduce_scatter(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return ALL_GATHER(gradient, *ctx.settings[:2]).narrow(0, 0, ctx.rows), None, None, None


def _of_all_gather(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return REDUCE_SCATTER(gradient, *ctx.settings, False), None, None


def _of_replicated(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return ALL_REDUCE(gradient, *ctx.settings, True), None, None


def _keep_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    p, ctx.settings = Product(*inputs[:-2]), inputs[-2:]
    ctx.rows, ctx.is_plain = p.x.shape[0] if p.scatters else None, p.weight_scale is None
    if ctx.is_plain:
        ctx.save_for_backward(p.x, p.weight, p.bias)
    else:
        keep_weight(ctx, inputs, output)


def _of_linear(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """That of the undivided layer: a result that every rank has counts once."""
    if ctx.rows is not None:
        gradient = ALL_GATHER(gradient, *ctx.settings).narrow(0, 0, ctx.rows)
    if not ctx.is_plain:
        return *quantized_linear_gradients(ctx, gradient), None, None, None
    x, weight, bias = ctx.saved_tensors
    needed = ctx.needs_input_grad[:7:3]
    of_x, of_weight, of_bias = linear_gradients(gradient, x, weight, bias, needed)
    return of_x, None, None, of_weight, None, None, of_bias, *(None,) * 5


torch.library.register_autograd(LINEAR, _of_linear, setup_context=_keep_product, lib=_library)
for _op, _backward in (
    (REPLICATED, _of_replicated),
    (ALL_REDUCE, _of_all_reduce),
    (REDUCE_SCATTER, _of_reduce_scatter),
    (ALL_GATHER, _of_all_gather),
):
    torch.library.register_autograd(_op, _backward, setup_context=_keep, lib=_library)
