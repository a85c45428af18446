"""The names that users of vLLM's and SGLang's operators already call."""

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

from torch import Tensor as _Tensor

from .._mode import _switch
from ..ops._matmul import matmul as _matmul
from ._fp8 import (
    GroupShape,
    QuantFP8,
    QuantizedActivation,
    ReLUSquaredActivation,
    kFp8StaticTensorSym,
    maybe_fused_act_quant,
)
from ._group import GroupCoordinator, get_tp_group, set_tp_group, sp_reduce_scatter

__all__ = [
    "GroupCoordinator",
    "GroupShape",
    "QuantFP8",
    "QuantizedActivation",
    "ReLUSquaredActivation",
    "disable_batch_invariant_mode",
    "enable_batch_invariant_mode",
    "get_tp_group",
    "is_batch_invariant_mode_enabled",
    "kFp8StaticTensorSym",
    "matmul_batch_invariant",
    "maybe_fused_act_quant",
    "set_batch_invariant_mode",
    "set_tp_group",
    "sp_reduce_scatter",
]


def matmul_batch_invariant(a: _Tensor, b: _Tensor, *, out: _Tensor | None = None) -> _Tensor:
    """`samebits.matmul`."""
    return _matmul(a, b, out=out)


def is_batch_invariant_mode_enabled() -> bool:
    return _switch.is_on()


def enable_batch_invariant_mode() -> None:
    """Turns the mode on. Unlike `samebits.enable`, calling it again changes nothing."""
    _switch.change_levels(lambda levels: levels or (False,))


def disable_batch_invariant_mode() -> None:
    """Turns the mode off, however often it was turned on."""
    _switch.change_levels(lambda _: ())


@_contextlib.contextmanager
def set_batch_invariant_mode(enabled: bool = True) -> _Iterator[None]:
    """Has the mode on or off within it, and afterwards as it was."""
    before = _switch.change_levels(lambda levels: (levels or (False,)) if enabled else ())
    try:
        yield
    finally:
        _switch.change_levels(lambda _: before)
