"""What `mode(strict=True)` refuses: PyTorch's reductions that samebits has not replaced."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import (
    all_operator_names,
    has_kernel,
    is_in_backward,
    parse_dispatch_key,
    schema_arguments,
    short_name,
    tree_leaves,
    unregister,
)
from ..ops._library import require

# By name, so that it also finds those that a later PyTorch adds. Any that is only made of other
# operators is judged by those.
_REDUCTIONS = re.compile(
    r"""
      mm($|_) | matmul | (^|_)q?linear($|_(comb|dyn|point|relu)) | mv$ | dot$          # products
    | conv(?!ert) | attention | transformer | rnn | _lstm$ | _gru$ | embedding_bag
    | norm(?!al) | softmax$ | avg_pool | loss | cross_entropy | dist($|_)
    | sum$ | sumexp | prod$ | mean$ | ^(std|var|trace)$ | histogram | bincount
    | (index|scatter|segment)_(add|reduce) | ^scatter$ | put($|_) | col2im  # into shared places
    | linalg_ | fft_ | solve | cholesky | geqrf | ormqr
    """,
    re.VERBOSE,
)
_NOT_REDUCTIONS = re.compile(
    r"backward|reorder|flatten_weight|^_use_|check_errors|linalg_cross|_safe_softmax|_elemt|resize|pack$"
)
_NAMESPACES = ("aten", "mkl", "mkldnn", "onednn", "quantized")
_LAYOUTS = ("", "Sparse", "SparseCsr", "NestedTensor", "Mkldnn")
_COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Masks add anything from -10,000 to -inf.
_MASKED_SCORE = -5000.0


def _adds_nothing(name: str, arguments: dict[str, Any]) -> bool:
    if name == "scatter":
        return "reduce" not in arguments
    return (
        (arguments.get("reduction") == 0 and not name.startswith("multi"))
        or arguments.get("accumulate") is False
        or arguments.get("ord") in (0, math.inf, -math.inf)
        or ("embedding_bag" in name and arguments.get("mode") == 2)  # max
        or arguments.get("reduce") in ("amax", "amin", "max", "min")
        or ("batch_norm" in name and (arguments.get("training") is False or "_no_" in name))
    )


def refuse_if_inexact(op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """For a call that is left to PyTorch's own kernel. Integers add in any order, and the laws
    cover only forward results."""
    name, schema = short_name(op).rstrip("_"), schema_arguments(op)
    named = {a.name: a.default_value for a in schema}
    named |= dict(zip(named, arguments, strict=False)) | keywords
    tensors = [x for x in tree_leaves(named) if isinstance(x, Tensor) and x.numel() > 0]
    inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    if inexact and not _adds_nothing(name, named) and not is_in_backward():
        x = inexact[0]
        layout = "nested " if x.is_nested else "" if x.layout == torch.strided else f"{x.layout} "
        raise RuntimeError(
            f"{name}: the mode does not cover this reduction of {layout}{x.dtype}, so a row's bits "
            "may depend on its batch or its device; move it out of the block, or drop strict=True"
        )


def refuse_padded_scores(x: Tensor, dim: int) -> None:
    """Attention that is written as products and a softmax counts a key's place from the first
    slot, where the kernel counts it from the first real key."""
    if x.dim() < 3 or dim % x.dim() != x.dim() - 1 or is_in_backward():
        return
    is_masked = x < _MASKED_SCORE
    require(
        ~(is_masked[..., :-1] & ~is_masked[..., 1:]).any(),
        "softmax: masked scores come before real ones, as in eager attention with left padding or "
        "packed rows, so a row's bits depend on its padding; use scaled_dot_product_attention "
        '(attn_implementation="sdpa", or need_weights=False), or pad on the right',
    )


@functools.cache
def _reductions() -> list[Any]:
    found = []
    for qualified in all_operator_names():
        space, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        stem = packet.rstrip("_")
        if space in _NAMESPACES and _REDUCTIONS.search(stem) and not _NOT_REDUCTIONS.search(stem):
            found.append(getattr(getattr(getattr(torch.ops, space), packet), overload or "default"))
    return found


def _keys_with_kernels(op: Any, is_covered: bool) -> Iterator[str]:
    has = functools.partial(has_kernel, op.name())
    for layout in _LAYOUTS[1:] if is_covered else _LAYOUTS:
        for backend in ("CPU",) if layout == "Mkldnn" else ("CPU", "CUDA"):
            if has(layout + backend) or (not layout and any(map(has, _COMPOSITE))):
                yield layout + backend


def _refusing(op: Any, key: str) -> Callable[..., Any]:
    original: Any = torch.library.get_kernel(op, parse_dispatch_key(key))

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        refuse_if_inexact(op, arguments, keywords)
        return original.call_boxed(keys, *arguments, **keywords)

    return kernel


def install(undo: contextlib.ExitStack, covered: Collection[str]) -> None:
    """Until `undo` closes. The operators in `covered` are left alone on dense tensors."""
    libraries = {space: torch.library.Library(space, "IMPL") for space in _NAMESPACES}
    for library in libraries.values():
        undo.callback(unregister, library)
    for op in _reductions():
        for key in _keys_with_kernels(op, op.namespace == "aten" and short_name(op) in covered):
            libraries[op.namespace].impl(op, _refusing(op, key), key, with_keyset=True)
