"""The norm of a whole model's gradients, however ranks divide the model."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import is_dtensor
from ..distributed._group import Group
from ..distributed._integers import gathered
from ..ops._exact_sums import ADD_SQUARES, SQUARE_LIMB_BITS, SQUARE_LIMBS, SQUARE_UNIT_BITS
from ..ops._library import FLOATS, call
from ._divisible import is_part
from ._slices import Slice, slices_of
from ._state import local, owners, reshard


class _Spread(NamedTuple):
    """Who has the rest of a gradient."""

    peers: Group | None
    replicas: Group | None
    #: FSDP2's, and its placements.
    mesh: Any

    def join(self, own: Tensor, operation: str) -> Tensor:
        """The "sum" or the "max" of all their integers."""
        if self.mesh is not None:
            from torch.distributed.tensor import DTensor, Partial, Replicate

            mesh, placements = self.mesh
            parts = [p if isinstance(p, Replicate) else Partial(operation) for p in placements]
            own = DTensor.from_local(own, mesh, parts).full_tensor().to(own.device)
        for group in self.peers, self.replicas:
            everyone = gathered(group, own)
            own = everyone.sum(0) if operation == "sum" else everyone.amax(0)
        return own


def _counted(gradient: Any, layer: Any, cut: Slice | None) -> Tensor:
    """What this process has of it, and no earlier rank has too."""
    if layer is not None and layer._is_shared:
        if cut is not None:
            whole = gradient.new_zeros(cut.whole.shape)
            cut.cut(whole).copy_(gradient)
            gradient = whole
        rows = layer._unrepeated(gradient)
        gradient = rows.redistribute(placements=gradient.placements) if is_dtensor(rows) else rows
    own = local(gradient)
    own = own.coalesce().values() if own.is_sparse else own
    return (own if own.dtype in FLOATS else own.float()).contiguous()


def _gradients(model: torch.nn.Module) -> Iterator[tuple[Any, Any, Slice | None]]:
    """Each one once, with its layer if ranks divide it, and its slice if replicas do."""
    modules = owners(model)
    for (parameter, module), cut in zip(modules.items(), slices_of(modules), strict=True):
        cut = cut if parameter.grad is None else None
        if (gradient := (parameter if cut is None else cut.own).grad) is not None:
            yield gradient, module if is_part(module, parameter) else None, cut


def _magnitude_bits(x: Tensor) -> Tensor:
    """Of its largest value. As integers they order like magnitudes, with NaN above them all."""
    ends = torch.stack(torch.aminmax(x)) if x.numel() else x.new_zeros(1)
    return (ends.float().view(torch.int32) & 0x7FFFFFFF).amax(0, keepdim=True)


def _norm(parts: dict[_Spread, list[Tensor]], device: torch.device) -> Tensor:
    """Squares are added as integers, in a unit that follows the largest value."""
    tops = [
        spread.join(torch.cat([_magnitude_bits(x).to(device) for x in own]).amax(0, True), "max")
        for spread, own in parts.items()
    ]
    top = torch.cat(tops).amax(0, keepdim=True)
    largest, total = top.view(torch.float32), top.new_zeros(SQUARE_LIMBS, dtype=torch.int64)
    for spread, own in parts.items():
        limbs = {x.device: torch.zeros_like(total, device=x.device) for x in own[::-1]}
        for x in own:
            call(ADD_SQUARES, limbs[x.device], x, largest.to(x.device))
        total += spread.join(torch.stack([x.to(device) for x in limbs.values()]).sum(0), "sum")
    low, middle, high = total.double()
    units = (high * 2.0**SQUARE_LIMB_BITS + middle) * 2.0**SQUARE_LIMB_BITS + low
    power = ((top >> 23).clamp(1, 253) << 23).view(torch.float32)[0].double()
    # The root of a float64 rounds to the nearest fp32 on any device.
    norm: Tensor = (units.sqrt() * power * 2.0 ** (-SQUARE_UNIT_BITS // 2)).float()
    return norm.where(largest[0].isfinite(), largest[0])


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> Tensor:
    """Scales a model's gradients so that their 2-norm is at most `max_norm`, and returns the norm
    that they had.

    The norm is that of the whole model, also when a group, FSDP2 or sliced `Gradients` divide it.
    Every rank calls this. The bits depend only on the gradients' values, and not on that division
    or on the device. PyTorch's own function sees only one rank's part, so it would scale the
    weights that ranks share by a different factor on each.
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
    parts = collections.defaultdict(list)
    for gradient, layer, cut in gradients:
        mesh = (gradient.device_mesh, gradient.placements) if is_dtensor(gradient) else None
        spread = _Spread(layer and layer.group, None if cut is None else cut.replicas, mesh)
        parts[spread].append(_counted(gradient, layer, cut))
    norm = _norm(parts, local(gradients[0][0]).device)
    # With a dimension, it stays in fp32 when it multiplies a narrower type.
    factor = (norm.new_full((1,), max_norm) / (norm + 1e-6)).clamp(max=1)
    for gradient, *_ in gradients:
        own = local(gradient)
        own.mul_((factor[0] if own.dim() == 0 or own.is_sparse else factor).to(own.device))
    return norm
