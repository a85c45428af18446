"""Drawing tokens from logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._library import call
from ._registration import end_gradient, no_gradients, operator


class Samples(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    #: How many of a row's logits are at least its token's. Empty, unless it was asked for.
    ranks: Tensor


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> tuple[Tensor, Tensor]:
    """Draws a token from each row of `logits`, and returns the tokens and their log-probabilities.

    A token depends only on its row's logits, seed, position and settings. `logits` is
    [rows, vocabulary], and `seeds` and `positions` are [rows] in int64 or int32. Each setting is a
    number or [rows]. A `temperature` of 0 is greedy.

    The filters apply in the order `min_p`, `top_k`, `top_p`, each to what the last one kept. A
    `top_k` of 0 or -1 keeps all. Tokens with equal logits are kept or dropped together.

    A log-probability is `samebits.log_softmax(logits.float() / temperature)` at the token, before
    any filter, and with a temperature of 1 for a greedy row. It has no gradient.

    A logit of -inf is masked, and is never drawn. A row that has a NaN or +inf, or is all masked,
    has the log-probability NaN. Its token is the first of its largest logits, where a NaN counts as
    masked.
    """
    return draw(logits, seeds, positions, temperature, top_k, top_p, min_p)[:2]


def draw(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
    *,
    with_ranks: bool = False,
) -> Samples:
    tensors: list[Tensor | None] = []
    numbers: list[float] = []
    for setting, is_count in (temperature, False), (top_k, True), (top_p, False), (min_p, False):
        if isinstance(setting, Tensor):
            rows = setting.expand(logits.shape[:1]) if setting.dim() == 0 else setting
            tensors.append(rows if is_count else rows.float())
        else:
            tensors.append(None)
        numbers.append(0 if isinstance(setting, Tensor) else setting)
    return Samples(*call(SAMPLE, logits, seeds, positions, *tensors, *numbers, with_ranks))


def _fake_sample(logits: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, with_ranks = logits.shape[:1], others[-1]
    return (
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty(rows, dtype=torch.float32),
        logits.new_empty(rows if with_ranks else (0,), dtype=torch.int64),
    )


SAMPLE = operator("sample", _fake_sample, no_gradients, end_gradient)
