"""A projection that holds its weight in FP8, and the tensors that it loads and saves."""

from typing import Any

import torch
from torch import Tensor

from ...nn._linear_base import LinearBase
from ...nn._state import whole as undivided
from ...ops._quantize import quantize
from ...ops._quantized import Quantized, scale_dtype, scale_shape
from . import _parts
from ._formats import SCALE_NAMES
from ._linear import Fp8Linear, mixed_class
from ._recipe import Recipe

E4M3 = torch.float8_e4m3fn
# Projections that read the same x.
_READERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def decoded_scale(scale: Tensor, scheme: str) -> Tensor:
    """In the type that the GEMM takes, exactly. One byte is an exponent: ue8m0."""
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if not scale.is_floating_point() or (scheme == "mxfp8" and scale.element_size() > 1):
        expected = "ue8m0" if scheme == "mxfp8" else "floats or ue8m0"
        raise RuntimeError(f"it is {scale.dtype}; expected {expected}")
    return scale.view(torch.uint8) if scheme == "mxfp8" else scale.float()


class Stored(Fp8Linear):
    """`quant` is the scheme of this rank's part, and may have more scales than the recipe's."""

    quant: str
    weight_scale: Tensor
    # The checkpoint's. See `share_input_scales`.
    _given_input_scale = 0.0

    def _weights(self, stand_in: Tensor | None) -> tuple[Tensor, Quantized]:
        return self.weight, self._operand()

    def hold_as(self, scheme: str) -> None:
        """Makes room for the scales."""
        self.quant = scheme
        shape, device = scale_shape(self.weight.shape, scheme), self.weight.device
        self.weight_scale = torch.empty(shape, dtype=scale_dtype(scheme), device=device)

    def own_tensors(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """What this rank keeps of a checkpoint's tensor. A plain weight is quantized."""
        shape, scheme = [self.out_features, self.in_features], self.recipe.weight
        name = SCALE_NAMES.get(name, name)
        if name == "input_scale" and self.input_scale is not None:
            scale = _shaped(decoded_scale(whole, "static"), [1])
            self._given_input_scale = 0.0 if scale.is_meta else scale.item()
            return {name: scale.clone()}
        if name == "weight_scale":
            scale = _shaped(decoded_scale(whole, scheme), scale_shape(shape, scheme))
            return {name: _parts.own_scale(self, scale, scheme, self.quant)}
        if name == "bias" and self.bias is not None:
            return {name: self.local_slice(_shaped(whole, shape[:1]))}
        if name != "weight":
            raise RuntimeError(f"the layer has none, with x quantized by {self.recipe.x!r}")
        if _shaped(whole, shape).dtype == E4M3:
            return {name: self._own(whole.view(torch.uint8)).view(E4M3)}
        if whole.element_size() < 2 or not whole.is_floating_point():
            raise RuntimeError(f"it is {whole.dtype}; expected {E4M3}, or a weight to quantize")
        place = whole.device if self.weight.is_meta else self.weight.device
        rounded = whole.to(place, self._compute_dtype or self._dtype)
        own = _parts.own_weight(self, quantize(rounded, scheme), self.quant)
        return {name: own.data, "weight_scale": own.scale}

    def whole_state(self) -> dict[str, Tensor]:
        """The undivided layer's `state_dict`. Every rank calls it."""
        weight, bias = self._operand(), None if self.bias is None else undivided(self.bias.detach())
        if self.group is not None:
            weight = _parts.whole_weight(self, weight, self.recipe.weight)
            bias = self._gathered_whole(bias) if bias is not None and self._dim == 0 else bias
        state = {"weight": weight.data} | ({} if bias is None else {"bias": bias})
        return state | self._saved_scales(weight.scale)

    def _saved_scales(self, of_weight: Tensor) -> dict[str, Tensor]:
        """A single scale is a scalar in transformers' format, and a vector in the other."""
        names = self.recipe.scale_names
        single = [] if names[0].endswith("_inv") else [1]
        scales = {names[0]: of_weight.view(single) if self.quant == "tensor" else of_weight}
        if self.input_scale is not None:
            scales[names[1]] = self.input_scale.view(single)
        return scales

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *others)
        for name in "weight_scale", "input_scale":
            destination.pop(prefix + name, None)
        for name, scale in self._saved_scales(self.weight_scale).items():
            destination[prefix + name] = scale

    def _is_own_part(self, name: str, given: Tensor) -> bool:
        """Whether it is from this rank's `state_dict`, and cannot be the whole layer's."""
        own, shape = getattr(self, name), (self.out_features, self.in_features)
        if own is None or name == "input_scale" or (name == "weight" and given.dtype != E4M3):
            return False
        whole = scale_shape(shape, self.recipe.weight) if name == "weight_scale" else shape
        return bool(given.shape == own.shape != tuple(whole[: own.dim()]))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        given = {
            name: undivided(state.pop(prefix + name)).detach()
            for name in ("weight", "bias", *SCALE_NAMES)
            if prefix + name in state
        }
        has_scale = any(SCALE_NAMES.get(name) == "weight_scale" for name in given)
        for name, tensor in given.items():
            try:
                if name == "weight" and has_scale != (tensor.dtype == E4M3):
                    raise RuntimeError(f"it is {tensor.dtype}; e4m3 and a scale come together")
                ours = SCALE_NAMES.get(name, name)
                is_own = self._is_own_part(ours, tensor)
                own = {ours: tensor} if is_own else self.own_tensors(name, tensor)
            except RuntimeError as error:
                others[-1].append(f"{prefix}{name}: {error}")
                return
            state.update({prefix + key: self._alone(part) for key, part in own.items()})
        super(LinearBase, self)._load_from_state_dict(state, prefix, *others)


def _shaped(whole: Tensor, shape: list[int]) -> Tensor:
    """Checkpoints differ in dimensions of size 1."""
    if [n for n in whole.shape if n != 1] != [n for n in shape if n != 1]:
        raise RuntimeError(f"it has shape {list(whole.shape)}; expected the whole tensor, {shape}")
    return whole.reshape(shape)


def store(layer: Any, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
    """Drops the layer's weight, and leaves one in FP8 to be loaded. Plain weights are rounded to
    `dtype` before they are quantized."""
    data = torch.empty(layer.weight.shape, dtype=E4M3, device=device)
    layer.__class__, layer.recipe, layer._dtype = mixed_class(Stored, type(layer)), recipe, dtype
    del layer.weight
    layer.register_buffer("weight", data)
    layer.hold_as(_parts.own_scheme(layer, recipe.weight))
    unknown = torch.full((1,), torch.nan, dtype=torch.float32, device=device)
    layer.register_buffer("input_scale", unknown if recipe.x == "static" else None)


def share_input_scales(parent: torch.nn.Module, *_: object) -> None:
    """Projections of one x all take the largest of their static scales, so that x can be quantized
    once. Calibration sees the same x in each, so they are nearly always equal already."""
    children = dict(parent.named_children())
    for names in _READERS:
        layers = [
            layer
            for name in children.keys() & names
            for layer in children[name].modules()
            if isinstance(layer, Stored) and layer._given_input_scale
        ]
        for layer in layers:
            layer.get_buffer("input_scale").fill_(max(x._given_input_scale for x in layers))
