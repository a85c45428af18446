"""The norm of a whole model's gradients, however ranks divide the model."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_dtensor
from ..ops import _reductions
from ._divisible import Divisible, is_part
from ._state import local, reshard


def _gradients(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each one once, with its layer if ranks divide it."""
    seen = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.grad is not None and parameter not in seen:
                seen.add(parameter)
                yield parameter.grad, module if is_part(module, parameter) else None


def _counted(gradient: Any, layer: Divisible | None) -> Tensor:
    """What this process has of it, and no earlier rank has too."""
    rows: Any = gradient if layer is None else layer._unrepeated(gradient)
    if rows is not gradient:
        gradient = rows.redistribute(placements=gradient.placements) if is_dtensor(rows) else rows
    own = local(gradient)
    return own.coalesce().values() if own.is_sparse else own


def _across_mesh(total: Tensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    sums = [place if isinstance(place, Replicate) else Partial() for place in placements]
    return DTensor.from_local(total, mesh, sums).full_tensor().to(total.device)


def _norm(gradients: list[tuple[Any, Divisible | None]]) -> Tensor:
    squares: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)
    for gradient, layer in gradients:
        own = _counted(gradient, layer)
        wide = torch.addcmul(own.new_zeros(1, dtype=torch.float32), own, own).float()
        spread = (gradient.device_mesh, gradient.placements) if is_dtensor(gradient) else None
        squares[layer and layer.group, spread, own.device].append(_reductions.sum(wide))
    totals = []
    for (group, spread, _), parts in squares.items():
        total = _reductions.sum(torch.stack(parts))[None]
        total = total if spread is None else _across_mesh(total, *spread)
        totals.append(total if group is None else group.all_reduce(total))
    # The root of a float64 rounds to the nearest fp32 on any device.
    return (
        _reductions.sum(torch.cat([t.to(totals[0].device) for t in totals])).double().sqrt().float()
    )


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> Tensor:
    """Scales a model's gradients so that their 2-norm is at most `max_norm`, and returns the norm
    that they had.

    The norm is that of the whole model, also when a group or FSDP2 divides it. Every rank calls
    this, and gets the same bits. PyTorch's own function sees only one rank's part, so it would
    scale the weights that ranks share by a different factor on each.
    """
    if not isinstance(model, torch.nn.Module):
        raise RuntimeError(
            f"clip_grad_norm_: model is a {type(model).__name__}; pass the model itself, since "
            "its parameters do not say how ranks divide them"
        )
    if not max_norm >= 0:
        raise RuntimeError(f"clip_grad_norm_: max_norm={max_norm}; expected at least 0")
    reshard(model)
    gradients = list(_gradients(model))
    if not gradients:
        return torch.zeros(())
    norm = _norm(gradients)
    # With a dimension, it stays in fp32 when it multiplies a narrower type.
    factor = (norm.new_full((1,), max_norm) / (norm + 1e-6)).clamp(max=1)
    for gradient, _ in gradients:
        own = local(gradient)
        own.mul_((factor[0] if own.dim() == 0 or own.is_sparse else factor).to(own.device))
    return norm
