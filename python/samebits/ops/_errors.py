"""The C++ library's errors, by their codes."""

import enum

import torch

from ._host import host_function

_take_error_code = host_function("take_error_code")


class Code(enum.IntEnum):
    """As samebits::ErrorCode."""

    OTHER = 0
    OUT_OF_MEMORY = 1
    OUT_OF_REACH = 2
    NO_PEER_ACCESS = 3
    GROUP_FAULT = 4


def code_of(error: RuntimeError) -> Code:
    """The first to catch an error takes its code from the thread, and the error then carries it."""
    attributes = vars(error)
    if "_samebits_code" not in attributes:
        attributes["_samebits_code"] = _take_error_code()
    return Code(attributes["_samebits_code"])


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """PyTorch's stable ABI has no way to raise that type from C++."""
    if not isinstance(error, torch.OutOfMemoryError) and code_of(error) == Code.OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(str(error)) from None
