"""What `mode()` puts in the place of PyTorch's kernels.

A replacement returns NotImplemented for a call that is not samebits' to make: another dtype, or
arguments that are wrong. PyTorch's own kernel then takes it, and raises its own errors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import decompose, has_kernel_or_fallback, unsafe_view
from ..ops._library import FLOATS, call
from ..ops._matmul import ADDMM, MATMUL, as_rows
from ..ops._norms import rms_norm
from ..ops._reductions import LOG_SOFTMAX, SOFTMAX, reduce
from ..ops._registration import require_one_device
from . import _routes, _sdpa, _strict

Replacement = Callable[..., Any]

_BACKENDS = ("CPU", "CUDA")


def _is_dense_float(x: Tensor) -> bool:
    return x.dtype in FLOATS and x.layout == torch.strided and not x.is_nested


def _is_product(ranks: tuple[int, int], a: Tensor, b: Tensor) -> bool:
    return (
        (a.dim(), b.dim()) == ranks
        and a.dtype == b.dtype
        and a.dtype in FLOATS
        and a.shape[:-2] == b.shape[:-2]
    )


def _product(
    ranks: tuple[int, int], a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None
) -> Any:
    return call(MATMUL, a, b, 1, out_dtype) if _is_product(ranks, a, b) else NotImplemented


def _add_product(
    ranks: tuple[int, int],
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Any:
    if not _is_product(ranks, a, b) or addend.dtype not in (a.dtype, out_dtype):
        return NotImplemented
    return call(ADDMM, addend, a, b, beta, alpha, out_dtype)


def _softmax(op: Any, strict: bool, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.dtype not in FLOATS or not -max(x.dim(), 1) <= dim < max(x.dim(), 1):
        return NotImplemented
    if strict and op is SOFTMAX:
        _strict.refuse_padded_scores(x, dim)
    return call(op, x, dim, torch.float32 if half_to_float else None)


def _reduce(
    name: str,
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    rank = max(x.dim(), 1)
    in_range = all(-rank <= d < rank for d in dim or ())
    if not x.is_floating_point() or (dtype or x.dtype) not in FLOATS or not in_range:
        return NotImplemented
    return reduce(name, x, dim, keepdim, dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """PyTorch adds the bias after rounding for some shapes and strides, and before for others.
    Without a bias, all of its ways end in the same product."""
    if bias is None or x.dim() == 0 or weight.dim() != 2 or bias.dim() > 1:
        return NotImplemented
    if not (_is_dense_float(x) and _is_dense_float(weight)):
        return NotImplemented
    result = torch.addmm(bias, as_rows(x), weight.t())
    return unsafe_view(result, (*x.shape[:-1], weight.shape[0]))


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if not _is_dense_float(x) or not shape or x.shape[-len(shape) :] != tuple(shape):
        return NotImplemented
    if weight is not None and (weight.dtype not in FLOATS or weight.shape != tuple(shape)):
        return NotImplemented
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    if len(shape) == 1:
        return rms_norm(x, weight, eps)
    flat_weight = None if weight is None else weight.flatten()
    return rms_norm(x.flatten(-len(shape)), flat_weight, eps).view(x.shape)


def _into_out(replacement: Replacement, casts: bool = False) -> Replacement:
    """The `.out` overload. If it `casts`, out's type is the default for `dtype`."""

    def overload(*arguments: Any, out: Tensor, **keywords: Any) -> Any:
        if casts and keywords.get("dtype") is None:
            keywords["dtype"] = out.dtype
        result = replacement(*arguments, **keywords)
        if result is NotImplemented or (result.dtype, result.device) != (out.dtype, out.device):
            return NotImplemented
        if out.shape != result.shape:
            out.resize_(result.shape)
        return out.copy_(result)

    return overload


def _in_place(replacement: Replacement) -> Replacement:
    def overload(target: Tensor, *arguments: Any, **keywords: Any) -> Any:
        result = replacement(target, *arguments, **keywords)
        if result is NotImplemented or result.shape != target.shape:
            return NotImplemented
        return target.copy_(result)

    return overload


def _kernels(strict: bool) -> Iterator[tuple[str, Replacement]]:
    """`matmul`, `einsum` and the whole-tensor `sum` and `mean` are made of these."""
    for plain, adding, ranks in (
        ("mm", "addmm", (2, 2)),
        ("bmm", "baddbmm", (3, 3)),
        ("mv", "addmv", (2, 1)),
    ):
        for name, replacement in (
            (plain, partial(_product, ranks)),
            (adding, partial(_add_product, ranks)),
        ):
            yield f"{name}.default", replacement
            yield f"{name}.out", _into_out(replacement)
            if ranks != (2, 1):
                yield f"{name}.dtype", replacement
                yield f"{name}.dtype_out", _into_out(replacement)
        yield f"{adding}_.default", _in_place(partial(_add_product, ranks))
    for name in "dot", "vdot":
        yield f"{name}.default", partial(_product, (1, 1))
    for name, op in (("_softmax", SOFTMAX), ("_log_softmax", LOG_SOFTMAX)):
        yield f"{name}.default", partial(_softmax, op, strict)
        yield f"{name}.out", _into_out(partial(_softmax, op, strict))
    for name, plain, out in (("sum", "dim_IntList", "IntList_out"), ("mean", "dim", "out")):
        yield f"{name}.{plain}", partial(_reduce, name)
        yield f"{name}.{out}", _into_out(partial(_reduce, name), casts=True)
    yield "_grouped_mm.default", _routes.grouped_mm
    yield "linear.out", _into_out(_linear)


def _composites() -> Iterator[tuple[str, Replacement]]:
    """These turn into other operators ahead of autograd, or after it in inference mode."""
    yield "linear.default", _linear
    yield "rms_norm.default", _rms_norm
    yield "scaled_dot_product_attention.default", _sdpa.scaled_dot_product_attention
    for name, replacement in (
        ("tensordot", _routes.tensordot),
        ("linalg_vecdot", _routes.vecdot),
        ("linalg_multi_dot", _routes.multi_dot),
        ("chain_matmul", _routes.multi_dot),
    ):
        yield f"{name}.default", replacement
        yield f"{name}.out", _into_out(replacement)
    for name in "lstm", "gru", "rnn_tanh", "rnn_relu":
        for overload in f"{name}.input", f"{name}.data":
            yield overload, partial(_routes.recurrent, _aten(overload))


def _aten(name: str) -> Any:
    packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


#: The operators that are samebits' on dense tensors, or are made of those that are.
COVERED = frozenset(
    ["softmax", "log_softmax"]
    + [name.split(".")[0] for name, _ in (*_kernels(False), *_composites())]
)


def _or_else(replacement: Replacement, op: Any, backend: str, strict: bool) -> Replacement:
    original: Any = torch.library.get_kernel(op, backend)

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        result = replacement(*arguments, **keywords)
        if result is NotImplemented:
            result = original.call_boxed(keys, *arguments, **keywords)
            if strict:  # only now, so that a wrong argument gets PyTorch's own error
                _strict.refuse_if_inexact(op, arguments, keywords)
        return result

    return kernel


def _only_meta(op: Any, *arguments: Any, **_: Any) -> Any:
    """PyTorch's own product of a real tensor and a meta one is memory that nothing has written."""
    require_one_device(op, arguments)
    return NotImplemented


def _or_decompose(replacement: Replacement, op: Any) -> Replacement:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        result = replacement(*arguments, **keywords)
        return decompose(op, *arguments, **keywords) if result is NotImplemented else result

    return kernel


def install(library: torch.library.Library, strict: bool) -> None:
    """The kernels are replaced until `library` is destroyed."""
    for name, replacement in _kernels(strict):
        op = _aten(name)
        for backend in _BACKENDS:
            # A build without CUDA has no CUDA kernels, and the CPU has none for `out_dtype`.
            if has_kernel_or_fallback(op.name(), backend):
                library.impl(
                    op, _or_else(replacement, op, backend, strict), backend, with_keyset=True
                )
        if "mm" in name or "mv" in name:
            kernel = _or_else(partial(_only_meta, op), op, "Meta", strict=False)
            library.impl(op, kernel, "Meta", with_keyset=True, allow_override=True)
    for name, replacement in _composites():
        for key in (*_BACKENDS, *(f"Autograd{backend}" for backend in _BACKENDS)):
            library.impl(_aten(name), _or_decompose(replacement, _aten(name)), key)
