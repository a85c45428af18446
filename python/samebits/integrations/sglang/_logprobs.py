"""Log-probabilities of given, top and named tokens, in the form that SGLang returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...models._scores import logprobs_at, pieces, with_top_tokens
from ._requests import to_device


def _scores(
    logits: Tensor, tokens: Tensor, top: int, named: Tensor, temperature: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The tokens and their log-probabilities, [rows, 1 + top + named]."""
    tokens = torch.cat([with_top_tokens(logits, tokens, top), named.expand(len(logits), -1)], 1)
    return tokens, logprobs_at(logits, tokens, temperature)


def _padded(named: Sequence[list[int]], device: torch.device) -> Tensor:
    width = max(map(len, named))
    return to_device([own + [0] * (width - len(own)) for own in named], torch.int64, device)


def asks_for_more(batch: Any) -> bool:
    """Than those of the tokens that are drawn."""
    return any(batch.top_logprobs_nums) or any(x is not None for x in batch.token_ids_logprobs)


def write_for_next(
    output: Any, batch: Any, logits: Tensor, drawn: Tensor, temperature: Tensor | None
) -> None:
    counts, named = batch.top_logprobs_nums, [own or [] for own in batch.token_ids_logprobs]
    top = max(counts)
    tokens, scores = _scores(logits, drawn, top, _padded(named, logits.device), temperature)
    output.next_token_logprobs = scores[:, 0]
    if top > 0:
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = (
            [row[1 : 1 + count] for row, count in zip(rows, counts, strict=True)]
            for rows in (scores, tokens)
        )
    if any(own is not None for own in batch.token_ids_logprobs):
        output.next_token_token_ids_logprobs_idx = named
        output.next_token_token_ids_logprobs_val = [
            row[: len(own)] for row, own in zip(scores[:, 1 + top :], named, strict=True)
        ]


def _prompt_rows(batch: Any) -> list[range]:
    """For each request, those of the step's tokens whose successors it wants scored."""
    ends = itertools.pairwise(itertools.accumulate(batch.extend_seq_lens_cpu, initial=0))
    skipped = batch.extend_logprob_start_lens_cpu
    return [range(first + skip, end) for (first, end), skip in zip(ends, skipped, strict=True)]


def scores_prompts(batch: Any) -> bool:
    return bool(batch.return_logprob) and any(_prompt_rows(batch))


def write_for_prompts(
    output: Any, batch: Any, hidden: Tensor, logits_of: Callable[[Tensor], Tensor]
) -> None:
    requests = _prompt_rows(batch)
    successors = batch.extend_input_logprob_token_ids_gpu.split([len(rows) for rows in requests])
    vocabulary, given = output.next_token_logits.shape[1], []
    output.input_top_logprobs_val, output.input_top_logprobs_idx = [], []
    output.input_token_ids_logprobs_val, output.input_token_ids_logprobs_idx = [], []
    for i, rows in enumerate(requests):
        top, named = batch.top_logprobs_nums[i], batch.token_ids_logprobs[i] or []
        own, ids = hidden[rows.start : rows.stop], _padded([named], hidden.device)
        parts = [
            _scores(logits_of(own[part]), successors[i][part], top, ids)
            for part in pieces(len(rows), vocabulary)
        ]
        tokens, scores = map(torch.cat, zip(*parts, strict=True))
        given.append(scores[:, 0])
        output.input_top_logprobs_val.append(scores[:, 1 : 1 + top].tolist() if top else [])
        output.input_top_logprobs_idx.append(tokens[:, 1 : 1 + top].tolist() if top else [])
        output.input_token_ids_logprobs_val.append(scores[:, 1 + top :].tolist() if named else [])
        output.input_token_ids_logprobs_idx.append([named] * len(rows) if named else [])
    output.input_token_logprobs = torch.cat(given)
