"""Tensor-parallel layers with the same bits on any batch, world size and device."""

from . import compat, nn, transformers
from ._attention import attention
from ._functional import (
    add_rms_norm,
    linear,
    log_softmax,
    matmul,
    mean,
    quantize,
    relu2,
    rms_norm,
    silu_mul,
    softmax,
    sum,
)
from ._group import Group
from ._launch import launch
from ._library import cmake_prefix_path
from ._mode import disable, enable, mode
from ._quantized import Quantized

__all__ = [
    "Group",
    "Quantized",
    "add_rms_norm",
    "attention",
    "cmake_prefix_path",
    "compat",
    "disable",
    "enable",
    "launch",
    "linear",
    "log_softmax",
    "matmul",
    "mean",
    "mode",
    "nn",
    "quantize",
    "relu2",
    "rms_norm",
    "silu_mul",
    "softmax",
    "sum",
    "transformers",
]

__version__ = "0.2.0"
