"""FP8 in a served model: joined projections, and weights that arrive one tensor at a time."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...nn._linear_base import LinearBase
from ...ops._matmul import linear
from ...ops._quantize import Quant
from ...ops._quantized import Quantized
from .._joined import Joined
from . import _sums
from ._formats import UNUSED
from ._parts import BLOCK
from ._recipe import Plan
from ._stored import E4M3, Stored, share_input_scales, store


class JoinedFp8(Joined):
    """Each row keeps the scales that it had, so the bits are those of the separate products."""

    def __init__(self, layers: Sequence[Stored], device: torch.device) -> None:
        scheme = layers[0].recipe.weight
        ends_in_a_block = any(len(layer.weight) % BLOCK for layer in layers[:-1])
        if scheme == "block" and (ends_in_a_block or any(x.quant != scheme for x in layers)):
            scheme = "group"
        scheme = "token" if scheme == "tensor" else scheme
        for layer in layers:
            layer.hold_as(scheme)
        super().__init__(layers, device)
        scale = self._allocate(layers, "weight_scale", device)
        self._first, self._operand = layers[0], Quantized(self._weight, scale, scheme)

    @property
    def input_quant(self) -> Quant | None:
        return self._first.input_quant

    def __call__(self, x: Tensor | Quantized) -> Tensor:
        return linear(self._first.quantized_input(x), self._operand, self._bias)


def joined(layers: Sequence[Any], device: torch.device) -> Joined | None:
    """Any projections of one x as one product, or None if they are not quantized alike."""
    recipes = {getattr(layer, "recipe", None) for layer in layers}
    if len(recipes) > 1:
        return None
    return Joined(layers, device) if recipes == {None} else JoinedFp8(layers, device)


def quantize_layers(layers: Mapping[str, Any], plan: Plan) -> None:
    """Of decoder layers on the meta device, by their indices."""
    for index, layer in layers.items():
        for name, module in layer.named_modules(prefix=f"model.layers.{index}"):
            if isinstance(module, LinearBase) and (recipe := plan(name)):
                store(module, recipe, torch.device("meta"), module.weight.dtype)
    _sums.scatter_where_it_pays(list(layers.values()))


def place(module: Any, device: torch.device) -> None:
    """Gives memory to what is still on the meta device, and leaves what has been joined. All but
    a static scale become parameters: an engine checks that those are loaded."""
    own = itertools.chain(module.named_parameters(recurse=False), module.named_buffers("", False))
    for name, tensor in [(name, tensor) for name, tensor in own if tensor.is_meta]:
        placed = torch.empty_like(tensor, device=device)
        setattr(
            module, name, placed if name == "input_scale" else torch.nn.Parameter(placed, False)
        )


class Loader:
    """Loads the FP8 layers of a model."""

    def __init__(self, layers: torch.nn.Module) -> None:
        self._layers = {
            f"{path}.{name}": (parent, layer)
            for path, parent in layers.named_modules(prefix="model.layers")
            for name, layer in parent.named_children()
            if isinstance(layer, Stored)
        }
        self._expects_e4m3 = False

    def start_checkpoint(self) -> None:
        """Of FP8 weights. A trainer may later send plain ones in their place."""
        self._expects_e4m3 = True

    def takes(self, name: str) -> bool:
        is_unused = bool(self._layers) and name.endswith(UNUSED)
        return is_unused or name.rpartition(".")[0] in self._layers

    def load(self, name: str, whole: Tensor) -> list[str]:
        """Returns the names of what it has written."""
        if name.endswith(UNUSED):
            return []
        path, _, key = name.rpartition(".")
        parent, layer = self._layers[path]
        try:
            if self._expects_e4m3 and key == "weight" and whole.dtype != E4M3:
                raise RuntimeError(
                    f"it is {whole.dtype}, but the checkpoint's quantization_config has it in FP8; "
                    "list it there among the layers to skip"
                )
            own = layer.own_tensors(key, whole)
        except RuntimeError as error:
            raise RuntimeError(f"samebits: {name}: {error}") from None
        for key, part in own.items():
            getattr(layer, key).copy_(part)
        if "input_scale" in own:
            share_input_scales(parent)
        return [f"{path}.{key}" for key in own]

    def finish_checkpoint(self) -> None:
        """The engine itself checks only that the parameters were loaded."""
        was_started, self._expects_e4m3 = self._expects_e4m3, False
        for path, (_, layer) in self._layers.items():
            if was_started and layer.recipe.x == "static" and not layer._given_input_scale:
                raise RuntimeError(
                    f"samebits: the checkpoint has no {path}.{layer.recipe.scale_names[1]}, but "
                    "its quantization_config has static scales for x"
                )
