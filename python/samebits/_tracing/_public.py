"""The two functions."""

import contextlib
import os

import torch

from ._diff import Difference, compare
from ._trace import Trace


def trace(model: torch.nn.Module) -> contextlib.AbstractContextManager[Trace]:
    """Records, for each call of `model` in the `with` block, a digest of each module's output for
    each real token. It also takes digests of the weights, and notes the settings, as it begins.

    The model is a language model of transformers, converted or not, inside any wrappers; or any
    module whose first argument is token ids, [batch, tokens]. On a tensor-parallel model every
    rank must trace, and each gets the trace of the whole. No result changes.
    """
    from ._recorder import record  # which looks for peft

    return record(model)


def diff(a: Trace | str | os.PathLike[str], b: Trace | str | os.PathLike[str]) -> Difference | None:
    """Returns where two traces, or their files, first differ, or None if they do not.

    It compares the tokens that both have. Two are the same token if the real tokens of their
    sequences are the same up to there, whatever the padding, packing, batch, decode step or world
    size. It raises an error if there are no such tokens.
    """
    return compare(*(own if isinstance(own, Trace) else Trace.load(own) for own in (a, b)))[0]
