"""Experts as published checkpoints have them: a tensor for each projection, or in MXFP4."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..nn import Experts

_PIECE = re.compile(
    r"(?P<path>.*\.experts)\.(?P<expert>\d+)\.(?P<role>(gate|up|down)_proj|w[123])\.weight"
)
_PACKED = re.compile(r"(?P<path>.*\.experts)\.(?P<key>(gate_up|down)_proj)_(?P<part>blocks|scales)")
# The parameter of each projection, and which of how many parts of its rows that is.
_ROLES = {
    **dict.fromkeys(["gate_proj", "w1"], ("gate_up_proj", 0, 2)),
    **dict.fromkeys(["up_proj", "w3"], ("gate_up_proj", 1, 2)),
    **dict.fromkeys(["down_proj", "w2"], ("down_proj", 0, 1)),
}
_E2M1 = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def is_mxfp4(settings: Mapping[str, Any]) -> bool:
    """Of a `quantization_config`. vLLM renames gpt-oss's."""
    return settings.get("quant_method") in ("mxfp4", "gpt_oss_mxfp4")


def current_name(name: str) -> str:
    """Mixtral's checkpoints have an older one."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def _require(name: str, found: Tensor, shape: tuple[int, ...], is_packed: bool) -> None:
    is_plain = found.is_floating_point() and found.element_size() > 1
    if found.shape != shape or not (found.dtype == torch.uint8 if is_packed else is_plain):
        raise RuntimeError(
            f"samebits: {name} is {found.dtype} of shape {list(found.shape)}; expected "
            f"{list(shape)}, {'in uint8' if is_packed else 'and not quantized'}"
        )


def _widened(blocks: Tensor, scales: Tensor) -> Tensor:
    """A byte has two values, the first in its low half. A block of 16 bytes has a power of two."""
    halves = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    values = torch.tensor(_E2M1, dtype=torch.float32, device=blocks.device)[halves.int()]
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


class ExpertLoader:
    """Puts those into a model's experts. A parameter counts as written once all of it has been, so
    that an engine notices a checkpoint that lacks an expert."""

    def __init__(self, layers: torch.nn.Module) -> None:
        modules = layers.named_modules(prefix="model.layers")
        self._layers = {path: module for path, module in modules if isinstance(module, Experts)}
        self._pieces: dict[str, set[tuple[int, int]]] = {}
        self._waiting: dict[str, dict[str, Tensor]] = {}

    def load(self, name: str, whole: Tensor) -> list[str] | None:
        """The names of what it has written, or None if the tensor is not of this kind."""
        found = _PIECE.fullmatch(name) or _PACKED.fullmatch(name)
        if found is None or (layer := self._layers.get(found["path"])) is None:
            return None
        return (self._load_piece if found.re is _PIECE else self._load_packed)(found, layer, whole)

    def _load_piece(self, name: re.Match[str], layer: Experts, piece: Tensor) -> list[str] | None:
        (key, part, parts), expert = _ROLES[name["role"]], int(name["expert"])
        if expert >= layer.num_experts:
            return None
        parameter, place = layer.get_parameter(key), expert - layer._first
        _require(name[0], piece, (parameter.shape[1] // parts, parameter.shape[2]), False)
        seen = self._pieces.setdefault(written := f"{name['path']}.{key}", set())
        if 0 <= place < len(parameter):
            parameter[place].chunk(parts)[part].copy_(piece)
            seen.add((place, part))
        return [written] * (len(seen) == parts * len(parameter))

    def _load_packed(self, name: re.Match[str], layer: Experts, packed: Tensor) -> list[str]:
        parameter, written = layer.get_parameter(name["key"]), f"{name['path']}.{name['key']}"
        shape = layer.num_experts, parameter.shape[2], parameter.shape[1] // 32
        _require(name[0], packed, (*shape, 16) if name["part"] == "blocks" else shape, True)
        both = self._waiting.setdefault(written, {})
        both[name["part"]] = layer.local_slice(packed).to(parameter.device, copy=True)
        if len(both) < 2:
            return []
        for own, blocks, scales in zip(parameter, both["blocks"], both["scales"], strict=True):
            own.copy_(_widened(blocks, scales).T)
        del self._waiting[written]
        return [written]
