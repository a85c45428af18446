"""Modules that a user has hooked or replaced, which must not be fused with a neighbour."""

from typing import Any

from .._torch_compat import has_global_forward_hooks, has_hooks


def is_watched(module: Any, *kinds: type) -> bool:
    """`kinds` are the classes that the decoder may have given it."""
    return type(module) not in kinds or has_hooks(module) or has_global_forward_hooks()
