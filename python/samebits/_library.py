"""Loads the operators, and calls them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

from ._errors import PATH, raise_if_out_of_memory

#: For CMAKE_PREFIX_PATH, so that `find_package(samebits)` finds the C++ library in this package.
cmake_prefix_path: str = str(Path(__file__).parent)

torch.ops.load_library(PATH)

MATMUL = torch.ops.samebits.matmul.default
MATMUL_OUT = torch.ops.samebits.matmul_out.default
ADDMM = torch.ops.samebits.addmm.default
LINEAR = torch.ops.samebits.linear.default
RMS_NORM = torch.ops.samebits.rms_norm.default
ADD_RMS_NORM = torch.ops.samebits.add_rms_norm.default
SOFTMAX = torch.ops.samebits.softmax.default
LOG_SOFTMAX = torch.ops.samebits.log_softmax.default
SUM = torch.ops.samebits.sum.default
MEAN = torch.ops.samebits.mean.default
RELU2 = torch.ops.samebits.relu2.default
SILU_MUL = torch.ops.samebits.silu_mul.default
SILU_MUL_APART = torch.ops.samebits.silu_mul_apart.default
ADD = torch.ops.samebits.add.default
ATTENTION = torch.ops.samebits.attention.default
ROPE = torch.ops.samebits.rope.default
QUANTIZE = torch.ops.samebits.quantize.default
DEQUANTIZE = torch.ops.samebits.dequantize.default
RELU2_QUANTIZED = torch.ops.samebits.relu2_quantized.default
SILU_MUL_QUANTIZED = torch.ops.samebits.silu_mul_quantized.default
RMS_NORM_QUANTIZED = torch.ops.samebits.rms_norm_quantized.default
ADD_RMS_NORM_QUANTIZED = torch.ops.samebits.add_rms_norm_quantized.default
LINEAR_QUANTIZED = torch.ops.samebits.linear_quantized.default
HEAP_ALL_REDUCE = torch.ops.samebits.heap_all_reduce.default
HEAP_REDUCE_SCATTER = torch.ops.samebits.heap_reduce_scatter.default
HEAP_ALL_GATHER = torch.ops.samebits.heap_all_gather.default
HEAP_REDUCE_SCATTER_NORM = torch.ops.samebits.heap_reduce_scatter_norm.default
HEAP_LINEAR = torch.ops.samebits.heap_linear.default
SUM_PARTS = torch.ops.samebits.sum_parts.default

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad
_BelowAutograd = torch._C._AutoDispatchBelowAutograd


def _refuse_tangents(op: Any, arguments: tuple[object, ...]) -> None:
    """PyTorch would drop them without a word. Below autograd they have been dealt with already."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    if torch._C._dispatch_tls_is_dispatch_key_excluded(autograd):
        return
    for tensor in arguments:
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(f"{op.name()}: forward-mode differentiation is not supported")


def call(op: Any, *arguments: object) -> Any:
    """An operator's autograd kernel is Python, and costs more than the rest of a call even when
    there is nothing to record. This goes around it then."""
    if _is_compiling():
        return op(*arguments)
    if forward_ad._current_level >= 0:
        _refuse_tangents(op, arguments)
    try:
        if _is_grad_enabled() and _any_requires_grad(*arguments):
            return op(*arguments)
        with _BelowAutograd():
            return op(*arguments)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def is_traced(*tensors: torch.Tensor) -> bool:
    """Whether the compiler or autograd has to see what is done with them."""
    if _is_compiling() or forward_ad._current_level >= 0:
        return True
    return bool(_is_grad_enabled() and _any_requires_grad(*tensors))


def call_below_autograd(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        with _BelowAutograd():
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
        torch._assert_async(holds, message)
    elif not holds:
        raise RuntimeError(message)
