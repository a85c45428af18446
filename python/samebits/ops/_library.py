"""Calls the compiled operators."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

from .._torch_compat import (
    BelowAutograd,
    any_requires_grad,
    assert_on_device,
    is_below_autograd,
    is_in_forward_mode,
    is_under_functorch,
)
from ._errors import raise_if_out_of_memory

#: For CMAKE_PREFIX_PATH, so that `find_package(samebits)` finds the C++ library in this package.
cmake_prefix_path: str = str(Path(__file__).parents[1])

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

#: For the `id` of each operator that has a gradient, a quick way to call it and record that. An
#: operator's own hash is Python.
RECORDERS: dict[int, Callable[..., Any]] = {}

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled


def _refuse_tangents(op: Any, arguments: tuple[object, ...]) -> None:
    """PyTorch would drop them without a word. Below autograd they have been dealt with already."""
    if is_below_autograd():
        return
    for tensor in arguments:
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(f"{op.name()}: forward-mode differentiation is not supported")


def call(op: Any, *arguments: object) -> Any:
    """An operator's autograd kernel is Python, and costs more than the rest of a call. This goes
    around it, except for the compiler and `torch.func`."""
    if _is_compiling():
        return op(*arguments)
    if is_in_forward_mode():
        _refuse_tangents(op, arguments)
    try:
        if _is_grad_enabled() and any_requires_grad(*arguments):
            return (op if is_under_functorch() else RECORDERS.get(id(op), op))(*arguments)
        with BelowAutograd():
            return op(*arguments)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def call_into(name: str, op: Any, arguments: tuple[object, ...], out: torch.Tensor) -> torch.Tensor:
    """Calls an operator that writes its last argument."""
    if _is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (*arguments, out)):
        raise RuntimeError(f"{name}: out= has no gradient, but an argument requires one")
    call(op, *arguments, out)
    if not _is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def is_traced(*tensors: torch.Tensor) -> bool:
    """Whether the compiler or autograd has to see what is done with them."""
    if _is_compiling() or is_in_forward_mode():
        return True
    return bool(_is_grad_enabled() and any_requires_grad(*tensors))


def call_below_autograd(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        with BelowAutograd():
            return function(*arguments)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def can_read(x: torch.Tensor) -> bool:
    """Whether the host may wait for x's values, and branch on them."""
    if _is_compiling() or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def require(holds: torch.Tensor, message: str) -> None:
    """Raises unless it holds, or where the host cannot know, asserts it on the device."""
    if not can_read(holds):
        assert_on_device(holds, message)
    elif not holds:
        raise RuntimeError(message)
