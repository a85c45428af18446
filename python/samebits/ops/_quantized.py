"""A tensor in e4m3, with its scales."""

import dataclasses
from collections.abc import Sequence
from types import EllipsisType

import torch
from torch import Tensor

from .._torch_compat import register_pytree_node
from ._library import FLOATS, call
from ._registration import end_gradient, no_gradients, operator

# In the order of samebits::Scheme: the rows and columns that share a scale, with None for all.
SHARING: dict[str, tuple[int | None, int | None]] = {
    "token": (1, None),
    "static": (None, None),
    "tensor": (None, None),
    "group": (1, 128),
    "block": (128, 128),
    "mxfp8": (1, 32),
}
SCHEMES = tuple(SHARING)
NUMBERS = {scheme: number for number, scheme in enumerate(SCHEMES)}


def scale_shape(shape: Sequence[int], scheme: str) -> list[int]:
    rows, columns = SHARING[scheme]
    if rows is None:
        return [1] * len(shape)
    down = [(size + rows - 1) // rows for size in shape[-2:-1]]
    return [*shape[:-2], *down, (shape[-1] + columns - 1) // columns if columns else 1]


def scale_dtype(scheme: str) -> torch.dtype:
    return torch.uint8 if scheme == "mxfp8" else torch.float32


def _fake_dequantize(data: Tensor, scale: Tensor, scheme: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


DEQUANTIZE = operator("dequantize", _fake_dequantize, no_gradients, end_gradient)


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """`data` in `torch.float8_e4m3fn`, times `scale`. `dtype` is the type that it stands for.

    `samebits.quantize` makes one, and so do a checkpoint's own tensors, which are not copied:

    | `scheme` | `scale`, for data of [..., M, K] |
    |---|---|
    | "static", "tensor" | fp32, one element |
    | "token" | fp32 [..., M, 1], or [..., M] |
    | "group" | fp32 [..., M, ceil(K / 128)] |
    | "block" | fp32 [..., ceil(M / 128), ceil(K / 128)] |
    | "mxfp8" | uint8 or `torch.float8_e8m0fnu` [..., M, ceil(K / 32)] |
    """

    data: Tensor
    scale: Tensor
    scheme: str
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        data, scale, scheme = self.data, self.scale, self.scheme
        if not isinstance(data, Tensor) or not isinstance(scale, Tensor):
            raise TypeError("Quantized: data and scale must be tensors")
        if scheme not in SCHEMES:
            raise RuntimeError(f"Quantized: scheme is {scheme!r}; expected one of {SCHEMES}")
        if data.dtype != torch.float8_e4m3fn or data.dim() == 0:
            raise RuntimeError(
                f"Quantized: data is {data.dtype} of shape {list(data.shape)}; "
                "expected torch.float8_e4m3fn with at least one dimension"
            )
        if self.dtype not in FLOATS:
            raise RuntimeError(f"Quantized: dtype is {self.dtype}; expected bf16, fp16 or fp32")
        if scheme == "mxfp8" and scale.dtype == torch.float8_e8m0fnu:
            object.__setattr__(self, "scale", scale.view(torch.uint8))
        elif scheme == "token" and scale.dim() == data.dim() - 1:
            object.__setattr__(self, "scale", scale[..., None])
        expected = None if self._has_one_scale else scale_shape(data.shape, scheme)
        fits = scale.numel() == 1 if expected is None else list(self.scale.shape) == expected
        if not fits or self.scale.dtype != scale_dtype(scheme) or scale.device != data.device:
            raise RuntimeError(
                f"Quantized: scale is {scale.dtype} of shape {list(scale.shape)} on {scale.device};"
                f" expected {scale_dtype(scheme)} of {expected or 'one element'} on {data.device}"
                f" for {scheme!r} and data of {list(data.shape)}"
            )

    @property
    def _has_one_scale(self) -> bool:
        return SHARING[self.scheme][0] is None

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """`data * scale`, rounded to `dtype`; by default its own. MXFP8 saturates."""
        number = NUMBERS[self.scheme]
        result: Tensor = call(DEQUANTIZE, self.data, self.scale, number, dtype or self.dtype)
        return result

    def _with(self, data: Tensor, scale: Tensor) -> "Quantized":
        return Quantized(data, scale, self.scheme, self.dtype)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Quantized":
        """The same bytes on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"Quantized.to: expected a device, not {device}; see dequantize")
        return self._with(
            *(t.to(device, non_blocking=non_blocking) for t in (self.data, self.scale))
        )

    def cpu(self) -> "Quantized":
        """The same bytes on the CPU."""
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "Quantized":
        """The same bytes on a GPU."""
        return self._with(self.data.cuda(device), self.scale.cuda(device))

    def contiguous(self) -> "Quantized":
        """The same values, with contiguous data and scales."""
        return self._with(self.data.contiguous(), self.scale.contiguous())

    def narrow(self, dim: int, start: int, length: int) -> "Quantized":
        """A view, as `Tensor.narrow` gives. A cut inside a group or a block is refused."""
        data = self.data.narrow(dim, start, length)
        size, from_end = self.shape[dim], data.dim() - dim % data.dim()
        shared = SHARING[self.scheme][-from_end] if from_end <= 2 else 1
        if self._has_one_scale or shared is None:
            return self._with(data, self.scale)
        start += size if start < 0 else 0
        for cut in (start, start + length):
            if cut % shared != 0 and cut != size:
                raise RuntimeError(
                    f"Quantized: a cut at {cut} of dimension {dim} is inside a {self.scheme!r} "
                    f"scale; use a multiple of {shared}"
                )
        first, count = ((n + shared - 1) // shared for n in (start, length))
        return self._with(data, self.scale.narrow(dim, first, count))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Quantized", ...]:
        """That many equal views: `weight.chunk(world_size, dim)[rank]` is a rank's."""
        size = self.shape[dim]
        if chunks < 1 or size % chunks != 0:
            raise RuntimeError(
                f"Quantized: dimension {dim} of {list(self.shape)} "
                f"does not make {chunks} equal chunks"
            )
        return tuple(self.narrow(dim, i * size // chunks, size // chunks) for i in range(chunks))

    def __getitem__(
        self, index: slice | EllipsisType | tuple[slice | EllipsisType, ...]
    ) -> "Quantized":
        """`narrow`, written with slices."""
        parts = list(index) if isinstance(index, tuple) else [index]
        result, dim = self, 0
        for position, part in enumerate(parts):
            if part is Ellipsis:
                dim = max(dim, self.data.dim() - len(parts) + position + 1)
                continue
            if not isinstance(part, slice) or part.step not in (None, 1):
                raise TypeError(
                    f"Quantized: cannot index by {part!r}; expected slices with no step"
                )
            start, stop, _ = part.indices(self.shape[dim])
            result, dim = result.narrow(dim, start, max(stop - start, 0)), dim + 1
        return result


def unpacked(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None, int]:
    """As an operator takes it: the data, the scale and the scheme's number."""
    return (x.data, x.scale, NUMBERS[x.scheme]) if isinstance(x, Quantized) else (x, None, 0)


def _unflatten(tensors: Sequence[Tensor], context: tuple[str, torch.dtype]) -> Quantized:
    """Unchecked, since PyTorch also puts other things than tensors in their place."""
    result = object.__new__(Quantized)
    for field, value in zip(dataclasses.fields(Quantized), (*tensors, *context), strict=True):
        object.__setattr__(result, field.name, value)
    return result


register_pytree_node(
    Quantized,
    lambda q: ([q.data, q.scale], (q.scheme, q.dtype)),
    lambda tensors, context: _unflatten(list(tensors), context),
)
