"""Tensor-parallel layers with the same bits on any batch, world size and device."""

import importlib as _importlib
import typing as _typing

from . import _old_pickles as _old_pickles
from . import compat, nn, optim, transformers
from ._mode._switch import disable, enable, mode
from ._tracing._diff import Difference
from ._tracing._public import diff, trace
from ._tracing._trace import Trace
from .distributed._group import Group
from .distributed._launch import launch
from .integrations._gradients import Gradients
from .nn._clip import clip_grad_norm_
from .ops._activations import gelu_tanh_mul, relu2, sigmoid_mul, silu_mul, softcap
from .ops._attention import attention
from .ops._convolution import short_convolution
from .ops._delta_rule import gated_delta_rule
from .ops._grouped import grouped_linear
from .ops._library import cmake_prefix_path
from .ops._logprobs import token_logprobs
from .ops._matmul import linear, matmul
from .ops._norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .ops._quantize import quantize
from .ops._quantized import Quantized
from .ops._reductions import log_softmax, mean, softmax, sum
from .ops._rope import rope
from .ops._routing import route
from .ops._sampling import sample

__all__ = [
    "Difference",
    "Gradients",
    "Group",
    "Quantized",
    "Trace",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "clip_grad_norm_",
    "cmake_prefix_path",
    "compat",
    "diff",
    "disable",
    "enable",
    "gated_delta_rule",
    "gelu_tanh_mul",
    "grouped_linear",
    "launch",
    "layer_norm",
    "linear",
    "log_softmax",
    "matmul",
    "mean",
    "mode",
    "nn",
    "optim",
    "quantize",
    "relu2",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "short_convolution",
    "sigmoid_mul",
    "silu_mul",
    "softcap",
    "softmax",
    "sum",
    "token_logprobs",
    "trace",
    "transformers",
]

__version__ = "0.2.0"

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("reference", "trl"):  # which need NumPy and TRL, as nothing else does
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
