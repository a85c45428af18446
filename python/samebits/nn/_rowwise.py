"""Activations and norms."""

from typing import Any

import torch
from torch import Tensor

from ..ops._activations import relu2
from ..ops._norms import add_rms_norm, rms_norm
from ..ops._quantized import Quantized
from ._state import gather_own_state


class ReLUSquared(torch.nn.Module):
    """`samebits.relu2`."""

    def forward(self, x: Tensor, *, quant: Tensor | str | None = None) -> Tensor | Quantized:
        return relu2(x, quant=quant)


class RMSNorm(torch.nn.Module):
    """`samebits.rms_norm` over the last dimension, or `add_rms_norm` when given a residual.

    It has the arguments and the state of `torch.nn.RMSNorm`, but `eps` is 1e-6 by default.
    """

    # What the weight is cast to in each call, if it is.
    _compute_dtype: torch.dtype | None = None

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else (*normalized_shape,)
        if len(shape) != 1:
            raise RuntimeError(f"RMSNorm: normalized_shape is {shape}; expected one dimension")
        self.normalized_shape, self.eps = shape, eps
        self.weight: torch.nn.Parameter | None
        ones = torch.ones(shape, device=device, dtype=dtype)
        self.register_parameter("weight", torch.nn.Parameter(ones) if elementwise_affine else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, quant: Tensor | str | None = None
    ) -> Tensor | Quantized | tuple[Tensor | Quantized, Tensor]:
        """With a `residual`, returns the norm of `x + residual`, and that sum."""
        if x.shape[-1:] != self.normalized_shape:
            raise RuntimeError(
                f"RMSNorm: x has shape {list(x.shape)}; expected [..., {self.normalized_shape[0]}]"
            )
        if residual is None:
            return rms_norm(x, self._used_weight(), self.eps, quant=quant)
        return add_rms_norm(x, residual, self._used_weight(), self.eps, quant=quant)

    def _used_weight(self) -> Any:
        weight = self.weight
        if self._compute_dtype is None or weight is None:
            return weight
        return weight.to(self._compute_dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        gather_own_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.weight is not None}"
        )
