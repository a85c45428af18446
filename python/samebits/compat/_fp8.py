"""The names that users of vLLM's fused activation and FP8 quantizer call."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import nn
from ..ops._activations import relu2
from ..ops._quantize import quantize


class _RowsAndColumns(NamedTuple):
    row: int
    col: int


class GroupShape(_RowsAndColumns):
    """The rows and columns that share a scale, with -1 for all."""

    PER_TENSOR: "GroupShape"
    PER_TOKEN: "GroupShape"


GroupShape.PER_TENSOR = GroupShape(-1, -1)
GroupShape.PER_TOKEN = GroupShape(1, -1)

_DYNAMIC_SCHEMES = {(-1, -1): "tensor", (1, -1): "token", (1, 128): "group", (128, 128): "block"}


@dataclasses.dataclass(frozen=True)
class _ScaleKey:
    dtype: torch.dtype
    static: bool
    group_shape: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _QuantKey:
    dtype: torch.dtype
    scale: _ScaleKey
    symmetric: bool = True


kFp8StaticTensorSym = _QuantKey(torch.float8_e4m3fn, _ScaleKey(torch.float32, True, (-1, -1)))


def _is_static_fp8(key: Any) -> bool:
    """By its fields, so that a layer may bring vLLM's own key."""
    scale = getattr(key, "scale", None)
    return (
        getattr(key, "dtype", None) == torch.float8_e4m3fn
        and getattr(key, "symmetric", False)
        and getattr(scale, "static", False)
        and getattr(scale, "group_shape", None) == (-1, -1)
    )


@dataclasses.dataclass(eq=False)
class QuantizedActivation:
    """What `maybe_fused_act_quant` hands to a layer that takes FP8."""

    data: Tensor
    scale: Tensor
    orig_dtype: torch.dtype
    orig_shape: torch.Size
    quant_key: Any


class ReLUSquaredActivation(nn.ReLUSquared):
    """`samebits.nn.ReLUSquared`."""

    forward_native = forward_cuda = nn.ReLUSquared.forward


class QuantFP8(torch.nn.Module):
    """`samebits.quantize`, returning `(data, scale)`."""

    def __init__(self, static: bool, group_shape: tuple[int, int]) -> None:
        super().__init__()
        shapes = [(-1, -1)] if static else list(_DYNAMIC_SCHEMES)
        if group_shape not in shapes:
            raise RuntimeError(
                f"QuantFP8: group_shape is {group_shape}; "
                f"with static={static}, expected one of {shapes}"
            )
        self.static, self.group_shape = static, group_shape
        self._scheme = _DYNAMIC_SCHEMES[group_shape]

    def forward(self, x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if (scale is not None) != self.static:
            raise RuntimeError(
                f"QuantFP8: static={self.static} takes {'a' if self.static else 'no'} scale"
            )
        result = quantize(x, self._scheme if scale is None else scale)
        return result.data, result.scale

    forward_native = forward_cuda = forward


def maybe_fused_act_quant(activation: Any, x: Tensor, linear: Any) -> Any:
    """ReLU² and `linear`'s static quantizer in one kernel, or else `activation(x)`.

    It fuses what vLLM's function does: contiguous bf16, for a layer whose `_input_quant_key` is
    `kFp8StaticTensorSym` and whose `input_scale` is one fp32 value on x's device.
    """
    key, scale = getattr(linear, "_input_quant_key", None), getattr(linear, "input_scale", None)
    if not (
        isinstance(activation, nn.ReLUSquared)
        and _is_static_fp8(key)
        and isinstance(scale, Tensor)
        and (scale.dtype, scale.numel(), scale.device) == (torch.float32, 1, x.device)
        and x.dtype == torch.bfloat16
        and x.dim() > 0
        and x.is_contiguous()
    ):
        return activation(x)
    return QuantizedActivation(relu2(x, quant=scale).data, scale, x.dtype, x.shape, key)
