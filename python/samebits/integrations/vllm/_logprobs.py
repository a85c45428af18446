"""Log-probabilities of given and of top tokens, in the form that vLLM returns."""

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from ...models._scores import logprobs_at, ranks_of, top_tokens

# Rows are taken a few at a time, since the temporaries are several times the logits' size.
_LOGITS_AT_ONCE = 1 << 24


def _pieces(logits: Tensor) -> list[slice]:
    rows = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
    return [slice(first, first + rows) for first in range(0, max(len(logits), 1), rows)]


def with_top_tokens(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """[rows, 1 + count]: each row's token, and then its most likely ones."""
    if count == 0:
        return tokens[:, None]
    top = torch.cat([top_tokens(logits[rows], count) for rows in _pieces(logits)])
    return torch.cat([tokens[:, None], top], 1)


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor | None = None) -> Tensor:
    return torch.cat(
        [
            logprobs_at(logits[r], tokens[r], None if temperature is None else temperature[r])
            for r in _pieces(logits)
        ]
    )


def scores(
    logits: Tensor, tokens: Tensor, logits_mode: bool, temperature: Tensor | None = None
) -> LogprobsTensors:
    """Of tokens[rows, n], whose first column is ranked. With `logits_mode` they are logits."""
    ranks = torch.cat([ranks_of(logits[rows], tokens[rows, 0]) for rows in _pieces(logits)])
    if logits_mode:
        return LogprobsTensors(tokens, logits.gather(1, tokens).float(), ranks)
    return LogprobsTensors(tokens, token_logprobs(logits, tokens, temperature), ranks)


def prompt_scores(logits: Tensor, count: int, tokens: Tensor, logits_mode: bool) -> LogprobsTensors:
    return scores(logits, with_top_tokens(logits, tokens, count), logits_mode)
