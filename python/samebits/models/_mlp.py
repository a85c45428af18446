"""The decoder's MLP, in each of the forms that checkpoints give it."""

from typing import Any

import torch
from torch import Tensor

from ..nn import ReLUSquared
from ..nn._linear import for_projections
from ..ops._activations import ACTIVATIONS, gelu_tanh_mul, silu_mul
from ..ops._library import call
from ..ops._quantize import Quant
from ._description import MlpSpec
from ._fp8._linear import input_quant
from ._fp8._serving import joined
from ._joined import Joined
from ._layout import Layout, Rows
from ._watched import is_watched


class Gate(torch.nn.Module):
    """A gate's activation alone. Unless it is watched, the MLP fuses it with the product."""

    #: Of [gate | up], and of those as two tensors.
    fused: Any
    apart: Any

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = call(self.apart, x, x.new_ones(()).expand_as(x))
        return result


class SiLU(Gate):
    fused, apart = staticmethod(silu_mul), ACTIVATIONS["silu_mul"].apart


class GeluTanh(Gate):
    fused, apart = staticmethod(gelu_tanh_mul), ACTIVATIONS["gelu_tanh_mul"].apart


GATES = {"silu": SiLU, "swish": SiLU, "gelu_pytorch_tanh": GeluTanh}


def activations(spec: MlpSpec) -> dict[str, Any]:
    """The modules that such an MLP can have, by transformers' names."""
    return GATES if spec.is_gated else {"relu2": ReLUSquared}


class Mlp(torch.nn.Module):
    _joined: Joined | None = None
    _activation: Any = SiLU
    _activation_name = "act_fn"
    _projections: tuple[str, ...] = ("gate_proj", "up_proj")

    def __init__(self, hidden: int, spec: MlpSpec, layout: Layout) -> None:
        super().__init__()
        self.group, self._activation = layout.group, activations(spec)[spec.activation]
        parts = [Rows(spec.features, layout.own_part(spec.features))]
        if spec.is_joined:
            parts *= 2
            self._projections, self._activation_name = ("gate_up_proj",), "activation_fn"
        elif not spec.is_gated:
            self._projections = ("up_proj",)
        for name in self._projections:
            self.add_module(name, layout.column_linear(hidden, spec.bias, *parts))
        self.down_proj = layout.row_linear(spec.features, hidden, spec.bias)
        self.add_module(self._activation_name, self._activation())

    def join(self, device: torch.device) -> None:
        self._joined = joined([getattr(self, name) for name in self._projections], device)

    @property
    def input_quant(self) -> Quant | None:
        return input_quant(self._joined)

    def _activated(self, x: Tensor) -> Any:
        kind, module = self._activation, getattr(self, self._activation_name)
        is_gated = issubclass(kind, Gate)
        if self._joined is not None:
            fused = kind.fused if is_gated else module
            return fused(self._joined(x), quant=input_quant(self.down_proj))
        x = for_projections(self, x)
        projected = [getattr(self, name)(x) for name in self._projections]
        if not is_gated:
            return module(*projected)
        if is_watched(module, kind):
            gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
            return module(gate) * up
        return call(kind.apart, *projected) if len(projected) == 2 else kind.fused(*projected)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self._activated(x))
        return result
