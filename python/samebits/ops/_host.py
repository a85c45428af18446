"""Loads the compiled library, and calls those of its operators that take no tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._torch_compat import call_unobserved

PATH = f"{Path(__file__).parents[1]}/lib/libsamebits_torch.so"

torch.ops.load_library(PATH)


def host_function(name: str) -> Callable[..., Any]:
    """`torch.ops.samebits_host.<name>`. It runs when it is called, and is never part of a graph."""
    op = getattr(torch.ops.samebits_host, name).default

    def call(*arguments: int) -> Any:
        if torch.compiler.is_dynamo_compiling():  # not as a decorator, which would import Dynamo
            return torch.compiler.disable(call_unobserved)(op, *arguments)
        return call_unobserved(op, *arguments)

    return call
