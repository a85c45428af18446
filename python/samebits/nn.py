"""Modules that call samebits' functions."""

import torch as _torch
from torch import Tensor as _Tensor

from . import _functional
from ._linear_layers import ColumnParallelLinear, Linear, RowParallelLinear
from ._quantized import Quantized as _Quantized

__all__ = ["ColumnParallelLinear", "Linear", "RMSNorm", "ReLUSquared", "RowParallelLinear"]


class ReLUSquared(_torch.nn.Module):
    """`samebits.relu2`."""

    def forward(self, x: _Tensor, *, quant: _Tensor | str | None = None) -> _Tensor | _Quantized:
        return _functional.relu2(x, quant=quant)


class RMSNorm(_torch.nn.Module):
    """`samebits.rms_norm` over the last dimension, or `add_rms_norm` when given a residual.

    It has the arguments and the state of `torch.nn.RMSNorm`, but `eps` is 1e-6 by default.
    """

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: _torch.device | str | None = None,
        dtype: _torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else (*normalized_shape,)
        if len(shape) != 1:
            raise RuntimeError(f"RMSNorm: normalized_shape is {shape}; expected one dimension")
        self.normalized_shape, self.eps = shape, eps
        self.weight: _torch.nn.Parameter | None
        ones = _torch.ones(shape, device=device, dtype=dtype)
        self.register_parameter("weight", _torch.nn.Parameter(ones) if elementwise_affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            _torch.nn.init.ones_(self.weight)

    def forward(
        self, x: _Tensor, residual: _Tensor | None = None, *, quant: _Tensor | str | None = None
    ) -> _Tensor | _Quantized | tuple[_Tensor | _Quantized, _Tensor]:
        if x.shape[-1:] != self.normalized_shape:
            raise RuntimeError(
                f"RMSNorm: x has shape {list(x.shape)}; expected [..., {self.normalized_shape[0]}]"
            )
        if residual is None:
            return _functional.rms_norm(x, self.weight, self.eps, quant=quant)
        return _functional.add_rms_norm(x, residual, self.weight, self.eps, quant=quant)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.weight is not None}"
        )
