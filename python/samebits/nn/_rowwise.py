"""Activations and norms."""

from typing import Any

import torch
from torch import Tensor

from ..ops._activations import relu2
from ..ops._norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from ..ops._quantized import Quantized
from ._accumulator import accumulator_of
from ._state import gather_own_state


class ReLUSquared(torch.nn.Module):
    """`samebits.relu2`."""

    def forward(self, x: Tensor, *, quant: Tensor | str | None = None) -> Tensor | Quantized:
        return relu2(x, quant=quant)


class Norm(torch.nn.Module):
    """What the norms over the last dimension share."""

    zero_centered = False
    # What the parameters are cast to in each call, if they are.
    _compute_dtype: torch.dtype | None = None

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        eps: float,
        zero_centered: bool,
        parameters: dict[str, bool],
        **placement: Any,
    ) -> None:
        super().__init__()
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else (*normalized_shape,)
        if len(shape) != 1:
            raise RuntimeError(
                f"{type(self).__name__}: normalized_shape is {shape}; expected one dimension"
            )
        self.normalized_shape, self.eps, self.zero_centered = shape, eps, zero_centered
        self.weight: torch.nn.Parameter | None
        for name, exists in parameters.items():
            values = torch.empty(shape, **placement)
            self.register_parameter(name, torch.nn.Parameter(values) if exists else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            torch.nn.init.constant_(parameter, name == "weight" and not self.zero_centered)

    def _check(self, op: str, x: Tensor) -> None:
        if x.shape[-1:] != self.normalized_shape:
            raise RuntimeError(
                f"{op}: x has shape {list(x.shape)}; expected [..., {self.normalized_shape[0]}]"
            )

    def _cast(self, parameter: Tensor) -> Tensor:
        return parameter if self._compute_dtype is None else parameter.to(self._compute_dtype)

    def _used(self, parameter: Tensor | None) -> Any:
        if parameter is None:
            return None
        if accumulator := accumulator_of(self):
            return accumulator.stand_in(parameter, self._cast)
        return self._cast(parameter)

    def _used_weight(self) -> Any:
        return self._used(self.weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        gather_own_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.weight is not None}"
            + ", zero_centered=True" * self.zero_centered
        )


class RMSNorm(Norm):
    """`samebits.rms_norm` over the last dimension, or `add_rms_norm` when given a residual.

    It has the arguments and the state of `torch.nn.RMSNorm`, but `eps` is 1e-6 by default. A
    `zero_centered` weight starts as zeros.
    """

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
    ) -> None:
        has = {"weight": elementwise_affine}
        super().__init__(normalized_shape, eps, zero_centered, has, device=device, dtype=dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, quant: Tensor | str | None = None
    ) -> Tensor | Quantized | tuple[Tensor | Quantized, Tensor]:
        """With a `residual`, returns the norm of `x + residual`, and that sum."""
        self._check("RMSNorm", x)
        others = self._used_weight(), self.eps
        if residual is None:
            return rms_norm(x, *others, zero_centered=self.zero_centered, quant=quant)
        return add_rms_norm(x, residual, *others, zero_centered=self.zero_centered, quant=quant)


class LayerNorm(Norm):
    """`samebits.layer_norm` over the last dimension, or `add_layer_norm` when given a residual.

    It has the arguments and the state of `torch.nn.LayerNorm`. A `zero_centered` weight starts as
    zeros.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
    ) -> None:
        has = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        super().__init__(normalized_shape, eps, zero_centered, has, device=device, dtype=dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, quant: Tensor | str | None = None
    ) -> Tensor | Quantized | tuple[Tensor | Quantized, Tensor]:
        """With a `residual`, returns the norm of `x + residual`, and that sum."""
        self._check("LayerNorm", x)
        others = self._used_weight(), self._used(self.bias), self.eps
        if residual is None:
            return layer_norm(x, *others, zero_centered=self.zero_centered, quant=quant)
        return add_layer_norm(x, residual, *others, zero_centered=self.zero_centered, quant=quant)
