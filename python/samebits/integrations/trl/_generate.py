"""Has the `generate` that TRL calls draw with `samebits.sample`, and keep its log-probabilities."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...ops._logprobs import logprobs_of


@contextlib.contextmanager
def recorded(model: Any, seeds: Tensor, temperature: float) -> Iterator[list[Tensor]]:
    """Gives a list that gets the log-probabilities of each step's tokens. As in the vLLM plug-in,
    they are those of the model's logits, before any penalty or filter."""
    logits: list[Tensor] = []
    steps: list[Tensor] = []

    # `generate` shows each new token to its stopping criteria. Its `scores` would keep all logits.
    def see_tokens(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        steps.append(logprobs_of(logits.pop(), input_ids[:, -1], temperature))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    generate = functools.partial(model.generate, seeds=seeds, stopping_criteria=[see_tokens])
    with (
        model.register_forward_hook(lambda _, __, result: logits.append(result.logits[:, -1])),
        mock.patch.object(model, "generate", generate),
    ):
        yield steps
