"""The linear layer whose K the ranks divide: a GEMM, and then an all-reduce or a reduce-scatter."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..ops._autocast import autocast
from ..ops._host import host_function
from ..ops._library import call
from ..ops._matmul import (
    LINEAR,
    LINEAR_QUANTIZED,
    keep_weight,
    linear_gradients,
    quantized_linear_gradients,
)
from ..ops._quantized import SCHEMES, SHARING, Quantized, unpacked
from ..ops._registration import Gradients
from ._checks import Member, check_tensor
from ._collective_ops import ALL_GATHER
from ._define import GROUP, define
from ._transport import DTYPES, Product, Transport, describe, find, own_shape

_shards_per_rank = host_function("shards_per_rank")


def shards_per_rank(k: int, shards: int, world_size: int) -> int:
    """Raises, with the numbers that would work, if the world would change the order of the sum."""
    if not isinstance(shards, int) or abs(shards) >= 1 << 63:
        raise RuntimeError(f"linear: shards={shards!r}; expected a whole number")
    return int(_shards_per_rank(k, shards, world_size))


_cached_shards_per_rank = functools.lru_cache(shards_per_rank)


def parallel_linear(
    group: Member,
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    shards: int,
    out_dtype: torch.dtype | None,
    scatters: bool,
) -> Tensor:
    op = "linear_reduce_scatter" if scatters else "linear_all_reduce"
    if isinstance(x, Quantized) and not isinstance(weight, Quantized):
        raise RuntimeError(f"{op}: x is quantized and weight is not")
    x, weight, bias = autocast(x, weight, bias)
    left, right = unpacked(x), unpacked(weight)
    check_tensor(group, op, "x", left[0], least_dimensions=1 + scatters, dtypes=DTYPES[:4])
    check_tensor(group, op, "weight", right[0], least_dimensions=2, dtypes=DTYPES[:4])
    if bias is not None:
        check_tensor(group, op, "bias", bias, shape=weight.shape[:1])
    if isinstance(weight, Quantized) and group.world_size > 1:
        of_x = SHARING[x.scheme][1] if isinstance(x, Quantized) else 128
        width = SHARING[weight.scheme][1] or of_x or 1
        if x.shape[-1] % width != 0:
            raise RuntimeError(
                f"{op}: {group.world_size} ranks cut K={x.shape[-1] * group.world_size} "
                f"inside a group of {width} that shares a scale"
            )
    settings = bias, shards, out_dtype or x.dtype, scatters, group._number, group.world_size
    result: Tensor = call(PARALLEL_LINEAR, *left, *right, *settings)
    return result


def _as_one_collective(transport: Transport, p: Product) -> Tensor:
    world_size = transport.world_size
    k = p.x.shape[-1] * world_size
    settings = _cached_shards_per_rank(k, p.shards, world_size), p.out_dtype
    bias = p.bias if transport.rank == 0 else None
    if p.weight_scale is None:
        partial = LINEAR(p.x, p.weight, bias, *settings)
    else:
        partial = LINEAR_QUANTIZED(*p[:6], bias, *settings)
    request = describe(p.op, partial.shape, p.out_dtype) + f", K={k}, shards={p.shards}"
    request += "" if p.weight_scale is None else f', a "{SCHEMES[p.weight_scheme]}" weight'
    request += ", with a bias" * (p.bias is not None)
    out: Tensor = partial.new_empty(own_shape(partial, world_size)) if p.scatters else partial
    with transport.one_collective(request, [out]) as primitives:
        (primitives.reduce_scatter if p.scatters else primitives.all_reduce)(out, partial, False)
    return out


def _run(*arguments: Any) -> Tensor:
    product = Product(*arguments[:-2])
    transport = find(product.op, arguments[-2])
    fused = transport.fused_linear(product)
    return _as_one_collective(transport, product) if fused is None else fused


def _fake(*arguments: Any) -> Tensor:
    return Product(*arguments[:-2]).empty_result(arguments[-1])


def _keep_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    p, ctx.settings = Product(*inputs[:-2]), inputs[-2:]
    ctx.rows, ctx.is_plain = p.x.shape[0] if p.scatters else None, p.weight_scale is None
    if ctx.is_plain:
        ctx.save_for_backward(p.x, p.weight, p.bias)
    else:
        keep_weight(ctx, inputs, output)


def _of_linear(ctx: Any, gradient: Tensor) -> Gradients:
    """That of the undivided layer: a result that every rank has counts once."""
    if ctx.rows is not None:
        gradient = ALL_GATHER(gradient, *ctx.settings).narrow(0, 0, ctx.rows)
    if not ctx.is_plain:
        return *quantized_linear_gradients(ctx, gradient), None, None, None
    x, weight, bias = ctx.saved_tensors
    needed = ctx.needs_input_grad[:7:3]
    of_x, of_weight, of_bias = linear_gradients(gradient, x, weight, bias, needed)
    return of_x, None, None, of_weight, None, None, of_bias, *(None,) * 5


PARALLEL_LINEAR = define(
    "parallel_linear(Tensor x, Tensor? x_scale, int x_scheme, Tensor weight, Tensor? weight_scale, "
    f"int weight_scheme, Tensor? bias, int shards, ScalarType out_dtype, bool scatters, {GROUP}) "
    "-> Tensor",
    _run,
    _fake,
    _of_linear,
    _keep_product,
)
