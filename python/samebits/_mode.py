"""The switch that gives plain PyTorch code samebits' kernels, for the whole process."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from . import _overrides

_lock = threading.RLock()
_depth = 0
_undo = contextlib.ExitStack()


def _take_over() -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        # A compiler would put kernels of its own in the place of the reductions, and would skip
        # roundings in what it fuses. So compiled functions run as they were written.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        _overrides.install(library)
        return undo.pop_all()


def depth() -> int:
    """How many calls of `enable` have yet to be undone."""
    return _depth


def change_depth(change: Callable[[int], int]) -> int:
    """Returns the depth that there was."""
    global _depth, _undo
    if torch.compiler.is_compiling():
        raise RuntimeError("samebits: the mode cannot be switched inside a compiled function")
    with _lock:
        before, after = _depth, change(_depth)
        if after and not before:
            _undo = _take_over()
        if before and not after:
            _undo.close()
        _depth = after
        return before


def enable() -> None:
    """Turns the mode on until a matching `disable`. Calls nest."""
    change_depth(lambda depth: depth + 1)


def disable() -> None:
    """Undoes one `enable`. With the mode off it does nothing."""
    change_depth(lambda depth: max(depth - 1, 0))


@contextlib.contextmanager
def mode() -> Iterator[None]:
    """Within it PyTorch's matrix products, softmaxes, sums, RMSNorm and attention are samebits'."""
    enable()
    try:
        yield
    finally:
        disable()
