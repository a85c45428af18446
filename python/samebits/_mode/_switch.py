"""The switch that gives plain PyTorch code samebits' kernels, for the whole process."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from .._torch_compat import unregister
from . import _overrides, _strict

#: For each call of `enable` that has yet to be undone, whether it was strict.
Levels = tuple[bool, ...]

_lock = threading.RLock()
_levels: Levels = ()
_undo = contextlib.ExitStack()


def _take_over(strict: bool) -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        # A compiler would put kernels of its own in the place of the reductions, and would skip
        # roundings in what it fuses. So compiled functions run as they were written.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path of MultiheadAttention and TransformerEncoder is one kernel of PyTorch's.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # It orders an einsum's products by their sizes, and so by the batch.
        undo.enter_context(torch.backends.opt_einsum.flags(enabled=False))
        library = torch.library.Library("aten", "IMPL")
        undo.callback(unregister, library)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _overrides.install(library, strict)
            if strict:
                _strict.install(undo, _overrides.COVERED)
        return undo.pop_all()


def is_on() -> bool:
    return bool(_levels)


def change_levels(change: Callable[[Levels], Levels]) -> Levels:
    """Returns those that there were."""
    global _levels, _undo
    if torch.compiler.is_compiling():
        raise RuntimeError("samebits: the mode cannot be switched inside a compiled function")
    with _lock:
        before, after = _levels, change(_levels)
        if (bool(after), any(after)) != (bool(before), any(before)):
            _undo.close()
            _levels = ()
            if after:
                _undo = _take_over(any(after))
        _levels = after
        return before


def enable(*, strict: bool = False) -> None:
    """Turns the mode on until a matching `disable`. Calls nest, and the mode is strict while any of
    them is."""
    change_levels(lambda levels: (*levels, bool(strict)))


def disable() -> None:
    """Undoes the last `enable`. With the mode off it does nothing."""
    change_levels(lambda levels: levels[:-1])


@contextlib.contextmanager
def mode(*, strict: bool = False) -> Iterator[None]:
    """A block in which PyTorch's own matmul, softmax, sum, RMSNorm and attention are
    batch-invariant, because they run on samebits' kernels. It applies to the whole process.

    Other reductions still run on PyTorch's kernels, and may depend on the batch. With `strict`,
    those raise an error instead.
    """

    def without_own(levels: Levels) -> Levels:  # another thread's block may have begun meanwhile
        own = [i for i, level in enumerate(levels) if level == bool(strict)][-1:]
        return tuple(level for i, level in enumerate(levels) if i not in own)

    enable(strict=strict)
    try:
        yield
    finally:
        change_levels(without_own)
