"""Makes a collective an operator, over any transport: for gradients and for the compiler.

It is marked as having an ordered effect. The compiler would otherwise be free to reorder, merge or
drop its calls, and could do so differently on each rank.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch_compat import keep_in_order
from ..ops._library import call_below_autograd
from ..ops._registration import Gradients, operator

_library = torch.library.Library("samebits", "FRAGMENT")
GROUP = "SymInt group, SymInt world_size"


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Gradients] | None = None,
    keep: Callable[..., None] | None = None,
) -> Any:
    """Defines it with `run` as its kernel. The other arguments are those of `operator`."""
    name = _library.define(schema)
    _library.impl(name, functools.partial(call_below_autograd, run), "CompositeExplicitAutograd")
    op = operator(name, fake, backward, keep)
    keep_in_order(_library, op)
    return op
