"""A projection that quantizes both operands, with straight-through gradients."""

from typing import Any

import torch
from torch import Tensor

from ...nn._accumulator import accumulator_of
from ...nn._linear_base import LinearBase
from ...ops._autocast import autocast
from ...ops._matmul import linear_gradients
from ...ops._quantize import Quant, quantize
from ...ops._quantized import Quantized
from ...ops._registration import Gradients
from . import _parts
from ._recipe import Recipe


class _StraightThrough(torch.autograd.Function):
    """Passes y on. x and the weight get the gradients that their rounded values would."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, schemes: tuple[str, str], *rounded: Tensor
    ) -> Tensor:
        ctx.schemes, ctx.dtype = schemes, x.dtype
        ctx.save_for_backward(*rounded)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        x = Quantized(saved[0], saved[1], ctx.schemes[0]).dequantize(ctx.dtype)
        weight = Quantized(saved[2], saved[3], ctx.schemes[1]).dequantize(ctx.dtype)
        of_x, of_weight, _ = linear_gradients(gradient, x, weight, None, ctx.needs_input_grad[1:])
        return gradient, of_x, of_weight, None, None, None, None, None


class Fp8Linear(LinearBase):
    """Comes before the class that a layer had, which still knows how ranks divide it."""

    recipe: Recipe
    input_scale: Tensor | None

    @property
    def input_quant(self) -> Quant | None:
        """The `quant=` with which whatever makes x can quantize it too, if there is one."""
        if self.recipe.x == "static":
            return self.input_scale
        return None if self.recipe.x == "token" and _parts.divides_inputs(self) else self.recipe.x

    def quantized_input(self, x: Tensor | Quantized) -> Quantized:
        if isinstance(x, Quantized):
            return x
        if (quant := self.input_quant) is None:
            return _parts.quantize_by_token(x.detach(), self.group)
        return quantize(x.detach(), quant)

    def _weights(self, stand_in: Tensor | None) -> tuple[Tensor, Quantized]:
        """What takes the gradient, and what is multiplied."""
        raise NotImplementedError

    def _multiplied(self, x: Tensor, stand_in: Tensor | None) -> tuple[Tensor, Any, Any]:
        left, (_, right) = self.quantized_input(x), self._weights(stand_in)
        return super().forward(left, _weight=right), left, right  # type: ignore[arg-type, call-arg]

    def forward(self, x: Tensor | Quantized, *, _weight: Tensor | None = None) -> Tensor:
        if accumulator := accumulator_of(self):
            return self._exact(accumulator, x, _weight)
        (x,) = autocast(x)
        left, (weight, right) = self.quantized_input(x), self._weights(_weight)
        y: Tensor = super().forward(left, _weight=right)  # type: ignore[arg-type, call-arg]
        is_recorded = torch.is_grad_enabled() and isinstance(x, Tensor)
        if is_recorded and (x.requires_grad or weight.requires_grad):
            rounded = left.data, left.scale, right.data, right.scale
            y = _StraightThrough.apply(y, x, weight, (left.scheme, right.scheme), *rounded)
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.recipe.weight!r}, x={self.recipe.x!r}"


class Master(Fp8Linear):
    """Keeps the weight that is trained, and quantizes it in each call."""

    input_scale = None
    _own_scheme: str
    _shares_scales: bool

    def _weights(self, stand_in: Tensor | None) -> tuple[Tensor, Quantized]:
        (weight,) = autocast(self._operand(stand_in))
        if not self._shares_scales:
            return weight, quantize(weight.detach(), self.recipe.weight)
        whole = quantize(self._gathered_whole(weight.detach()), self.recipe.weight)
        return weight, _parts.own_weight(self, whole, self._own_scheme)


_CLASSES: dict[tuple[type, type], type] = {}


def mixed_class(kind: type[Fp8Linear], plain: type) -> type:
    if (bases := (kind, plain)) not in _CLASSES:
        _CLASSES[bases] = type(kind.__name__ + plain.__name__, bases, {"__module__": __name__})
    return _CLASSES[bases]


def _blank(kind: type[Fp8Linear], plain: type) -> Any:
    """Lets pickle make those classes."""
    return object.__new__(mixed_class(kind, plain))


def keep_master(layer: Any, recipe: Recipe) -> None:
    layer.__class__, layer.recipe = mixed_class(Master, type(layer)), recipe
    layer._own_scheme = _parts.own_scheme(layer, recipe.weight)
    layer._shares_scales = _parts.shares_scales(layer, recipe.weight)


def input_quant(reader: Any) -> Quant | None:
    """For any projection, or joined ones. None means that it takes x as it is."""
    return getattr(reader, "input_quant", None)
