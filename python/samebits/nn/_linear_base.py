"""What all linear layers share: a weight that may be quantized or divided, and its loading."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._torch_compat import is_dtensor
from ..distributed._group import Group
from ..distributed._parallel_linear import shards_per_rank
from ..ops._quantize import quantize, scheme_of
from ..ops._quantized import Quantized, scale_dtype, scale_shape
from ._accumulator import Accumulator
from ._columns import Columns
from ._divisible import Divisible
from ._exact_linear import exact_linear
from ._state import gather_own_state

Device = torch.device | str | None
Layer = TypeVar("Layer", bound="LinearBase")
Whole = TypeVar("Whole", Tensor, Quantized)


class LinearBase(Divisible, torch.nn.Linear):
    """Holds one of `parts` equal slices of the weight, along `dim`. It is a `torch.nn.Linear` for
    the sake of tools that look for those, and `in_features` and `out_features` are the whole's."""

    weight_scale: Tensor | None
    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    # What the parameters are cast to in each call, if they are.
    _compute_dtype: torch.dtype | None = None
    # For a model's layer whose output features ranks may divide.
    _columns: Columns | None = None

    def __init__(
        self,
        shape: tuple[int, int],
        bias: bool,
        shards: int,
        quant: str | None,
        device: Device,
        dtype: torch.dtype | None,
        *,
        dim: int = 0,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Linear would allocate the whole weight
        self.out_features, self.in_features = shape
        self.shards, self.quant = shards, quant
        self._dim, self._part, self._parts = dim, part, parts
        self._dtype = dtype or torch.get_default_dtype()
        name = type(self).__name__
        if shape[dim] % parts != 0:
            features = f"{'in' if dim else 'out'}_features={shape[dim]}"
            raise RuntimeError(f"{name}: {parts} ranks do not divide {features}")
        shards_per_rank(self.in_features, shards, parts if dim else 1)
        whole = torch.empty(shape, dtype=dtype, device="meta")
        if quant is None:
            self.weight = torch.nn.Parameter(
                torch.empty(self._own(whole).shape, dtype=dtype, device=device)
            )
            self.register_buffer("weight_scale", None)
        else:
            if scheme_of(name, quant)[1] is not None:
                raise RuntimeError(f"{name}: quant is a tensor; expected the name of a scheme")
            scale = whole.new_empty(scale_shape(shape, quant), dtype=scale_dtype(quant))
            own = self._own(Quantized(whole.to(torch.float8_e4m3fn), scale, quant))
            for key, like in ("weight", own.data), ("weight_scale", own.scale):
                self.register_buffer(key, torch.empty(like.shape, dtype=like.dtype, device=device))
        rows = torch.empty(len(self.weight), dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(rows) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes a whole `torch.nn.Linear` and keeps this rank's part, so ranks with the same
        seed hold parts of the same layer."""
        if self.weight.is_meta:
            return
        dtype = self._dtype if self.quant else self.weight.dtype
        shape = self.in_features, self.out_features, self.bias is not None
        self.load_state_dict(torch.nn.Linear(*shape, self.weight.device, dtype).state_dict())

    @classmethod
    def _of(
        cls: type[Layer], linear: torch.nn.Linear, device: Device, *group: Group, **options: Any
    ) -> Layer:
        if isinstance(linear, LinearBase) and (linear.quant or linear._is_divided):
            raise RuntimeError(
                f"{cls.__name__}.from_linear: the layer is already quantized or divided among "
                "ranks; expected one with a whole, plain weight"
            )
        weight, bias = linear.weight, linear.bias
        arguments: Any = *weight.shape[::-1], *group, bias is not None, "meta", weight.dtype
        layer = cls(*arguments, **options)
        layer.to_empty(device=device).train(linear.training)
        if weight.is_meta:  # until it is loaded, its results must not pass for numbers
            for tensor in layer.state_dict().values():
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
        else:
            layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(getattr(linear, name).requires_grad)
        return layer

    @property
    def _is_divided(self) -> bool:
        """Whether this rank holds only a part of the weight."""
        return self.weight.shape != (self.out_features, self.in_features)

    def local_slice(self, whole: Whole) -> Whole:
        """This rank's part of the whole layer's weight or bias, as a view of it.

        The weight is [out_features, in_features], and may be `Quantized`. A loader that streams a
        checkpoint can write `layer.weight.copy_(layer.local_slice(whole))`.
        """
        shape = [self.out_features, self.in_features]
        if list(whole.shape) not in (shape, shape[:1]):
            raise RuntimeError(
                f"{type(self).__name__}.local_slice: the tensor has shape {list(whole.shape)}; "
                f"expected the whole weight, {shape}, or the whole bias, {shape[:1]}"
            )
        part: Whole = self._own(whole) if self._dim < len(whole.shape) else whole
        return part

    def _own(self, whole: Any) -> Any:
        size = whole.shape[self._dim] // self._parts
        return whole.narrow(self._dim, self._part * size, size)

    def _used(self, parameter: Any) -> Any:
        """The weight or the bias as a call uses it."""
        if self._compute_dtype is None or parameter is None:
            return parameter
        return parameter.to(self._compute_dtype)

    def _operand(self, stand_in: Tensor | None = None) -> Any:
        if stand_in is not None:
            return stand_in
        if self.quant is None or self.weight_scale is None:
            return self._used(self.weight)
        return Quantized(self.weight, self.weight_scale, self.quant)

    def _multiplied(self, x: Tensor, stand_in: Tensor | None) -> tuple[Tensor, Any, Any]:
        """The result of a call, and its two operands."""
        weight, kind = self._operand(stand_in), type(self)
        return kind.forward(self, x, _weight=weight), x, weight  # type: ignore[call-arg]

    def _exact(self, accumulator: Accumulator, x: Any, stand_in: Tensor | None) -> Tensor:
        multiply = functools.partial(self._multiplied, stand_in=stand_in)
        return exact_linear(accumulator, self, x, multiply, stand_in)

    def _divides(self, own: Tensor) -> bool:
        return self._dim < own.dim()

    def _whole_shape(self, own: Tensor) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[: own.dim()]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes the whole layer's tensors, or this rank's. `state` is a copy of the caller's."""
        gather_own_state(self, state, prefix)
        keys = [prefix + name for name in ("weight", "weight_scale", "bias")]
        found: list[Any] = [state.get(key) for key in keys]
        weight, scale, bias = found
        errors = others[-1]
        if isinstance(weight, Tensor) and not is_dtensor(weight):
            try:
                state.update(zip(keys, self._own_weight(weight.detach(), scale), strict=False))
            except RuntimeError as error:
                errors.append(f"{keys[0]}: {error}")
                return
        is_plain = isinstance(bias, Tensor) and not is_dtensor(bias)
        if is_plain and self._dim == 0 and bias.shape == (self.out_features,):
            state[keys[2]] = self._alone(self.local_slice(bias.detach()))
        super()._load_from_state_dict(state, prefix, *others)

    def _own_weight(self, weight: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
        is_whole = weight.shape == (self.out_features, self.in_features)
        is_quantized = weight.dtype == torch.float8_e4m3fn
        if is_quantized and (self.quant is None or scale is None):
            raise RuntimeError("it is quantized; that needs a layer with quant=, and weight_scale")
        if scale is not None and not is_quantized:
            raise RuntimeError(f"it is {weight.dtype}; beside a weight_scale, expected e4m3")
        if self.quant is None:
            return (self._alone(self._own(weight)) if is_whole else weight,)
        if scale is not None:
            q = Quantized(weight, scale, self.quant)
        elif is_whole:
            place = weight.device if self.weight.is_meta else self.weight.device
            q = quantize(weight.to(place, self._dtype), self.quant)
        else:
            whole = [self.out_features, self.in_features]
            raise RuntimeError(f"it has shape {list(weight.shape)}; only all {whole} is quantized")
        data, scale = q.data, q.scale
        if is_whole:
            data, scale = self._alone(self._own(q).data), self._alone(self._own(q).scale)
        return data, scale.reshape(scale_shape(data.shape, self.quant))

    def _alone(self, part: Tensor) -> Tensor:
        """If it is assigned, it must not keep the whole tensor alive."""
        return part.clone(memory_format=torch.contiguous_format) if self._parts > 1 else part

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A quantized weight moves with the module, and keeps its types when that is cast."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight.device)).dtype
        keys = ("weight", "weight_scale", "input_scale") if self.quant else ()
        kept = {key: x.dtype for key in keys if (x := getattr(self, key, None)) is not None}
        try:
            for key, dtype in kept.items():
                integer = torch.int32 if dtype == torch.float32 else torch.uint8
                setattr(self, key, getattr(self, key).view(integer))
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for key, dtype in kept.items():
                setattr(self, key, getattr(self, key).view(dtype))

    def extra_repr(self) -> str:
        names = ["in_features", "out_features", "shards", "quant", "sequence_parallel"]
        shown = [f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name)]
        return ", ".join([*shown, f"bias={self.bias is not None}"])
