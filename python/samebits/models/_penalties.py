"""Penalties on the tokens that a sequence has had. Each step is one IEEE operation, so the results
are the same in any batch and on any device."""

import torch
from torch import Tensor


def with_repetition_penalty(logits: Tensor, penalty: Tensor) -> Tensor:
    """Of fp32 logits[rows, n] whose tokens have appeared, and penalty[rows or 1, 1]."""
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def with_penalties(
    logits: Tensor, counts: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    """The same, where `counts` says how often each was generated."""
    logits = with_repetition_penalty(logits, repetition) - frequency * counts
    return logits - presence * (counts > 0)


def penalize(
    logits: Tensor, tokens: Tensor, given: Tensor, lengths: Tensor, penalties: Tensor
) -> None:
    """In place. Row i has had `lengths[i]` of `tokens[i]`, of which `given[i]` were its prompt.
    `penalties` is [rows or 1, 3], in the order of `with_penalties`."""
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    is_real = columns < lengths[:, None]
    seen = tokens.where(is_real, tokens[:, :1])
    is_new = (is_real & (columns >= given[:, None])).int()
    counts = torch.zeros_like(logits, dtype=torch.int32).scatter_add_(1, seen, is_new)
    values = with_penalties(logits.gather(1, seen), counts.gather(1, seen), *penalties.split(1, 1))
    logits.scatter_(1, seen, values)
