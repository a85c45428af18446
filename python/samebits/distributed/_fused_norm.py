"""Reduce-scatter, the residual's sum, RMSNorm, quantization and all-gather as one operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops._library import call
from ..ops._norms import ADD_RMS_NORM, ADD_RMS_NORM_QUANTIZED, RMS_NORM, RMS_NORM_QUANTIZED
from ..ops._quantize import QUANTIZE, Quant, scheme_of
from ..ops._quantized import NUMBERS, SCHEMES, SHARING, Quantized
from ._checks import Member, check_tensor, checked_widens
from ._collective_ops import ALL_GATHER, REDUCE_SCATTER
from ._define import GROUP, define
from ._transport import Norm, Normalized, Transport, describe, find, gathered_shape, own_shape

_OP = "reduce_scatter_norm"


def reduce_scatter_norm(
    group: Member,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    quant: Quant | None,
    gather: bool,
    accumulate: torch.dtype | None,
) -> Any:
    check_tensor(group, _OP, "x", x, least_dimensions=2)
    if weight is not None:
        check_tensor(group, _OP, "weight", weight, shape=x.shape[-1:])
    if residual is not None:
        check_tensor(group, _OP, "residual", residual, shape=own_shape(x, group.world_size))
    if not 0 <= eps <= torch.finfo(torch.float32).max:
        raise RuntimeError(f"{_OP}: eps={eps}; it must be at least 0, and finite in fp32")
    widens = checked_widens(_OP, x, accumulate)
    scheme, scale = (None, None) if quant is None else scheme_of(_OP, quant)
    if scale is not None:
        check_tensor(group, _OP, "quant", scale, dtypes=(torch.float32,))
        if scale.numel() != 1:
            raise RuntimeError(f"{_OP}: quant has shape {list(scale.shape)}; expected one value")

    number = None if scheme is None else NUMBERS[scheme]
    settings = weight, eps, residual, number, scale, gather, widens
    is_mixed = residual is not None and residual.dtype != x.dtype
    if is_mixed or _needs_gradient(x, weight, residual):
        data, scales, total = _as_operators(group, x, Norm(*settings), is_mixed)
    else:
        data, scales, total = call(
            REDUCE_SCATTER_NORM, x, group._number, group.world_size, *settings
        )
    y: Tensor | Quantized = data
    if scheme is not None:
        dtype = torch.float32 if is_mixed else x.dtype
        y = Quantized(data, scales if scale is None else scale, scheme, dtype)
    return y if residual is None else (y, total)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _steps(
    rows: Tensor,
    norm: Norm,
    run: Callable[..., Any],
    gathered: Callable[[Tensor], Tensor],
    quantizes_last: bool,
) -> Normalized:
    """All that follows the reduce-scatter, which gave `rows`. `run` calls an operator."""
    weight, eps, residual, scheme, scale, gather, _ = norm
    scales, total = rows.new_empty(0, dtype=torch.float32), rows.new_empty(0)
    if scheme is None or quantizes_last:
        if residual is None:
            data = run(RMS_NORM, rows, weight, eps)
        else:
            data, total = run(ADD_RMS_NORM, rows, residual, weight, eps)
        data = gathered(data) if gather else data
        if scheme is not None:
            data, scales = run(QUANTIZE, data, scheme, scale)
        return data, scales, total
    if residual is None:
        data, scales = run(RMS_NORM_QUANTIZED, rows, weight, eps, scheme, scale)
    else:
        data, scales, total = run(
            ADD_RMS_NORM_QUANTIZED, rows, residual, weight, eps, scheme, scale
        )
    if gather:
        data, scales = gathered(data), gathered(scales) if scale is None else scales
    return data, scales, total


def _as_operators(group: Member, x: Tensor, norm: Norm, is_mixed: bool) -> Normalized:
    """Each step is an operator that autograd can record."""

    def gathered(own: Tensor) -> Tensor:
        whole: Tensor = call(ALL_GATHER, own, group._number, group.world_size)
        return whole.narrow(0, 0, x.shape[0])

    rows = call(REDUCE_SCATTER, x, group._number, group.world_size, norm.widens)
    if is_mixed and norm.residual is not None:  # as `+` would promote them
        rows, norm = rows.float(), Norm(norm.weight, norm.eps, norm.residual.float(), *norm[3:])
    return _steps(rows, norm, call, gathered, quantizes_last=True)


def _as_one_collective(transport: Transport, x: Tensor, norm: Norm) -> Normalized:
    request = describe(_OP, x.shape, x.dtype, norm.widens)
    request += ", with a residual" * (norm.residual is not None)
    request += "" if norm.scheme is None else f', as "{SCHEMES[norm.scheme]}"'
    # A scale that rows of two ranks share can only be computed from all rows.
    quantizes_last = (
        norm.gather
        and norm.scheme is not None
        and norm.scale is None
        and SHARING[SCHEMES[norm.scheme]][0] != 1
    )
    outputs: list[Tensor] = []
    with transport.one_collective(request + ", gathered" * norm.gather, outputs) as primitives:

        def gathered(own: Tensor) -> Tensor:
            whole = own.new_empty(gathered_shape(own, transport.world_size))
            primitives.all_gather(whole, own)
            return whole if len(whole) == len(x) else whole[: len(x)].clone()

        rows = x.new_empty(own_shape(x, transport.world_size))
        primitives.reduce_scatter(rows, x, norm.widens)
        results = _steps(rows, norm, lambda op, *inputs: op(*inputs), gathered, quantizes_last)
        outputs += results
    return results


def _run(x: Tensor, group: int, world_size: int, *settings: Any) -> Normalized:
    transport, x, norm = find(_OP, group), x.contiguous(), Norm(*settings)
    fused = transport.fused_norm(x, norm)
    return _as_one_collective(transport, x, norm) if fused is None else fused


def _fake(x: Tensor, group: int, world_size: int, *settings: Any) -> Normalized:
    return Norm(*settings).empty_results(x, world_size)


# It has no gradient: where one is needed, the steps run as operators, with the same bits.
REDUCE_SCATTER_NORM = define(
    f"reduce_scatter_norm(Tensor x, {GROUP}, Tensor? weight, float eps, Tensor? residual, "
    "int? scheme, Tensor? scale, bool gather, bool widens) -> (Tensor, Tensor, Tensor)",
    _run,
    _fake,
)
