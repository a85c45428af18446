"""The C++ library's errors, by their codes."""

import ctypes
import enum
from pathlib import Path

import torch

PATH = f"{Path(__file__).parents[1]}/lib/libsamebits_torch.so"


class Code(enum.IntEnum):
    """As samebits::ErrorCode."""

    OTHER = 0
    OUT_OF_MEMORY = 1
    OUT_OF_REACH = 2
    NO_PEER_ACCESS = 3
    GROUP_FAULT = 4


def code_of(error: RuntimeError) -> Code:
    """For the last error that the library has raised on this thread."""
    return Code(ctypes.CDLL(PATH).samebits_error_code(str(error).encode(errors="replace")))


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """PyTorch's stable ABI has no way to raise that type from C++."""
    if not isinstance(error, torch.OutOfMemoryError) and code_of(error) == Code.OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(str(error)) from None
