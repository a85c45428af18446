"""The gated delta net, which some layers of a hybrid model have in the place of attention."""

import dataclasses
from typing import Any, Protocol

import torch
from torch import Tensor

from ..nn._accumulator import Accumulator, accumulator_of, put_back
from ..nn._linear import for_projections, replicated
from ..ops._activations import SILU_MUL_APART
from ..ops._convolution import short_convolution
from ..ops._delta_rule import gated_delta_rule
from ..ops._exact_sums import with_receiver
from ..ops._library import call
from ._description import DeltaSpec, LayerSpec, NormSpec
from ._head_norm import HeadRMSNorm
from ._joined import Joined
from ._layout import Layout, Rows


@dataclasses.dataclass
class DeltaInputs:
    """What a layer has projected for this rank's heads, [batch, tokens, ...], and the weights of
    the steps that carry a state."""

    #: q, k and v, before their convolution.
    x: Tensor
    decay: Tensor
    beta: Tensor
    filters: Tensor
    gates: tuple[Tensor, Tensor]
    #: With this rank's counts of heads.
    spec: DeltaSpec

    def with_tokens(self, change: Any) -> "DeltaInputs":
        x, decay, beta = map(change, (self.x, self.decay, self.beta))
        return DeltaInputs(x, decay, beta, self.filters, self.gates, self.spec)

    def run(self, states: tuple[Any, Any] = (None, None), **sequences: Any) -> tuple[Tensor, Any]:
        """The result and the two new states. `sequences` are for both of samebits' functions."""
        x, recent = short_convolution(self.x, self.filters, state=states[0], **sequences)
        spec = self.spec
        q, k, v = x.split_with_sizes(spec.widths, -1)
        q, k = (t.unflatten(-1, (spec.key_heads, spec.key_size)) for t in (q, k))
        inputs = q, k, v.unflatten(-1, (spec.heads, spec.value_size)), self.decay, self.beta
        result, state = gated_delta_rule(
            *inputs, state=states[1], normalize=True, gates=self.gates, **sequences
        )
        return result, (recent, state)


class StateStore(Protocol):
    """What a `KeyStore` is for attention."""

    def mix(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Runs them from the stored states, and stores the new ones."""


class Filters(torch.nn.Conv1d):
    """Holds the convolution's weight. Like the gates', it is small, and every rank has it all."""


class GatedRMSNorm(HeadRMSNorm):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        """x is [..., heads, size], and `gate` has as many values for each token."""
        result: Tensor = call(SILU_MUL_APART, gate, super().forward(x).view(gate.shape))
        return result


class DeltaNet(torch.nn.Module):
    rope_layer_type = None
    input_quant = None
    _joined: Joined | None = None

    def __init__(self, layer: LayerSpec, spec: DeltaSpec, index: int, layout: Layout) -> None:
        super().__init__()
        self.group, self.layer_idx = layout.group, index
        own, run = layout.own_part(spec.key_heads), spec.heads // spec.key_heads
        self.own_spec = spec.part(spec.key_heads // len(own))

        def rows(each: int) -> Rows:
            """Of a projection that has that many for each key head."""
            return Rows(spec.key_heads * each, range(own.start * each, own.stop * each))

        keys, values, gates = rows(spec.key_size), rows(run * spec.value_size), rows(run)
        projections = {"qkv": [keys, keys, values], "z": [values], "b": [gates], "a": [gates]}
        if spec.is_joined:
            both = 2 * (spec.key_size + run * spec.value_size)
            projections = {"qkvz": [rows(both)], "ba": [rows(2 * run)]}
        self._widths = {
            f"in_proj_{name}": sum(len(part.own) for part in parts)
            for name, parts in projections.items()
        }
        for name, parts in zip(self._widths, projections.values(), strict=True):
            self.add_module(name, layout.column_linear(layer.hidden_size, False, *parts))
        self._channels, self._heads = [keys, keys, values], slice(gates.own.start, gates.own.stop)

        place: Any = {"device": layout.device, "dtype": layout.dtype}
        channels = sum(spec.widths)
        self.conv1d = Filters(channels, channels, spec.width, groups=channels, bias=False, **place)
        self.A_log, self.dt_bias = (
            torch.nn.Parameter(torch.empty(spec.heads, **place)) for _ in range(2)
        )
        self.norm = GatedRMSNorm(spec.value_size, NormSpec(layer.norm.eps), layout)
        self.out_proj = layout.row_linear(values.total, layer.hidden_size, False)

    def join(self, device: torch.device) -> None:
        self._joined = Joined([getattr(self, name) for name in self._widths], device)

    def _projected(self, x: Tensor) -> list[Tensor]:
        """q, k and v as one tensor, the result's gate, beta and the decay."""
        if self._joined is None:
            x = for_projections(self, x)
            found = [getattr(self, name)(x) for name in self._widths]
        else:
            found = list(self._joined(x).split_with_sizes(list(self._widths.values()), -1))
        if not (spec := self.own_spec).is_joined:
            return found
        vectors, gates = (t.unflatten(-1, (spec.key_heads, -1)) for t in found)
        each = [width // spec.key_heads for width in spec.widths]
        *qkv, z = vectors.split_with_sizes([*each, each[2]], -1)
        mixed = torch.cat([t.flatten(-2) for t in qkv], -1)
        return [mixed, z, *(t.flatten(-2) for t in gates.chunk(2, -1))]

    def _own_filters(self, filters: Tensor) -> Tensor:
        if self.group is None:
            return filters
        parts = filters.split_with_sizes([rows.total for rows in self._channels])
        pairs = zip(parts, self._channels, strict=True)
        return torch.cat([part[rows.own.start : rows.own.stop] for part, rows in pairs])

    def _weights(self, dtype: torch.dtype) -> list[Tensor]:
        """This rank's filters and two gates. Parameters that are kept in fp32 are rounded, as a
        sampler has them."""
        filters, *gates = (
            replicated(p.to(dtype), self.group)
            for p in (self.conv1d.weight, self.A_log, self.dt_bias)
        )
        return [self._own_filters(filters), *(gate[self._heads] for gate in gates)]

    def _stand_ins(self, accumulator: Accumulator, dtype: torch.dtype) -> list[Tensor]:
        """The same, with their sums for receivers."""
        whole, group = self.conv1d.weight, self.group
        filters = self._own_filters(whole.detach())[:, 0].to(dtype)
        sums = accumulator.sums_of(
            whole, filters.mT.shape, lambda x: put_back(whole.shape, self._own_filters, group, x.mT)
        )
        gates = (
            accumulator.stand_in(
                p, lambda x: x.to(dtype), pick=lambda x: x[self._heads], group=group
            )
            for p in (self.A_log, self.dt_bias)
        )
        return [with_receiver(filters, sums), *gates]

    def _inputs(self, x: Tensor, decay: Tensor, beta: Tensor) -> DeltaInputs:
        exact = accumulator_of(self)
        filters, a_log, dt_bias = (
            self._stand_ins(exact, x.dtype) if exact else self._weights(x.dtype)
        )
        return DeltaInputs(x, decay, beta, filters, (a_log, dt_bias), self.own_spec)

    def forward(
        self, x: Tensor, angles: object, states: StateStore, wanted: Tensor | None = None
    ) -> Tensor:
        """It is called as attention is."""
        mixed, gate, beta, decay = self._projected(x)
        mixed = states.mix(self.layer_idx, self._inputs(mixed, decay, beta))
        if wanted is not None:
            mixed, gate = mixed[:, wanted], gate[:, wanted]
        result: Tensor = self.out_proj(self.norm(mixed, gate).flatten(2))
        return result
