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
from ..ops._registration import Gradients, on_one_device

_library = torch.library.Library("samebits", "FRAGMENT")
GROUP = "SymInt group, SymInt world_size"


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Gradients] | None = None,
    keep: Callable[..., None] | None = None,
) -> Any:
    """`keep` saves what `backward` needs."""
    name = _library.define(schema)
    _library.impl(name, functools.partial(call_below_autograd, run), "CompositeExplicitAutograd")
    op = getattr(torch.ops.samebits, name).default
    torch.library.register_fake(op, on_one_device(op, fake), lib=_library)
    keep_in_order(_library, op)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=keep, lib=_library)
    return op
