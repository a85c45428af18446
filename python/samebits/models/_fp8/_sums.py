"""From a row-parallel projection to the next norm, with each rank normalizing only its own rows.

The ranks then gather FP8, which is half the bytes of an all-reduce's result. In between, each keeps
only its own rows of the residual. Every route adds in the same order, so the bits are the same.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...nn import RMSNorm
from ...ops._matmul import linear
from ...ops._quantize import Quant
from ...ops._quantized import Quantized
from ._linear import mixed_class
from ._parts import divides_inputs
from ._stored import Stored

#: With fewer tokens, the GEMM's own all-reduce is the quickest: it has one exchange, and not two.
FEWEST_SCATTERED = 1024
#: With this many ranks, hiding the reduce-scatter in the GEMM is worth a norm and gathers of their
#: own.
FEWEST_OVERLAPPING = 4


@dataclasses.dataclass(frozen=True)
class PendingSum:
    """In the place of a projection's result. x is [1, tokens, this rank's features]."""

    layer: "Scattering"
    x: Quantized

    def add_and_normalize(self, norm: Any, residual: Any, quant: Quant | None) -> tuple[Any, Any]:
        layer, group, tokens = self.layer, self.layer.group, self.x.shape[1]
        x, residual = _reshaped(self.x, 0), residual[0]
        if layer.is_first:
            padded = F.pad(residual, (0, 0, 0, -tokens % group.world_size))
            residual = padded.chunk(group.world_size)[group.rank]

        def gathered(own: Tensor) -> Tensor:
            whole: Tensor = group.all_gather(own)
            return whole[:tokens]

        weight, bias = layer._operand(), layer.bias
        if group.world_size < FEWEST_OVERLAPPING:
            own_shards = layer.shards // group.world_size
            partial = linear(x, weight, bias if group.rank == 0 else None, shards=own_shards)
            y, residual = group.reduce_scatter_norm(
                partial, norm.weight, norm.eps, residual=residual, quant=quant, gather=True
            )
        else:
            rows = group.linear_reduce_scatter(x, weight, bias, shards=layer.shards)
            y, residual = norm(rows, residual, quant=quant)
            y = _each(y, gathered)
        return _reshaped(y, None), (gathered(residual) if layer.is_last else residual)[None]


def _each(x: Any, change: Any) -> Any:
    """Applies `change` to what has a row for each token."""
    if isinstance(x, Tensor):
        return change(x)
    scale = x.scale if x.scheme == "static" else change(x.scale)
    return Quantized(change(x.data), scale, x.scheme, x.dtype)


def _reshaped(x: Any, index: int | None) -> Any:
    return _each(x, lambda tensor: tensor[index])


class Scattering(Stored):
    #: Whether it is given the whole residual, and whether it has to give the whole back.
    is_first = is_last = False

    def forward(self, x: Tensor | Quantized) -> Any:  # type: ignore[override]
        if x.shape[0] != 1 or x.shape[1] < FEWEST_SCATTERED:
            return super().forward(x)
        return PendingSum(self, self.quantized_input(x))


def _adds_then_normalizes(layer: Any) -> bool:
    """Whether each of its projections' sums goes straight to the residual and a plain RMSNorm."""
    norms = [m for m in layer.children() if m not in (layer.self_attn, layer.mlp)]
    return len(norms) == 2 and all(type(norm) is RMSNorm for norm in norms)


def scatter_where_it_pays(layers: Sequence[Any]) -> None:
    """Not in the last layer, nor in the sum that is its input: those are picked from by token."""
    sums = [x for layer in layers for x in (layer.self_attn.o_proj, layer.mlp.down_proj)][:-3]
    are_ours = all(isinstance(layer, Stored) and divides_inputs(layer) for layer in sums)
    if sums and are_ours and all(map(_adds_then_normalizes, layers)):
        for layer in sums:
            layer.__class__ = mixed_class(Scattering, type(layer).__bases__[1])
        sums[0].is_first = sums[-1].is_last = True
