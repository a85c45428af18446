"""Tensor-parallel layers with the same bits on any batch, world size and device."""

from . import compat
from ._functional import add_rms_norm, linear, log_softmax, matmul, mean, rms_norm, softmax, sum
from ._library import cmake_prefix_path
from ._mode import disable, enable, mode

__all__ = [
    "add_rms_norm",
    "cmake_prefix_path",
    "compat",
    "disable",
    "enable",
    "linear",
    "log_softmax",
    "matmul",
    "mean",
    "mode",
    "rms_norm",
    "softmax",
    "sum",
]

__version__ = "0.1.0"
