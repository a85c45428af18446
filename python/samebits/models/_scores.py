"""What a host works out from logits beside the token that it draws. Each step is exact, or one IEEE
operation, so the results are the same in any batch and on any device."""

import torch
from torch import Tensor

from ..ops._reductions import log_softmax


def logprobs_at(logits: Tensor, tokens: Tensor, temperature: Tensor | None = None) -> Tensor:
    """Those that `sample` gives, for tokens[rows, n] and temperature[rows]."""
    if temperature is not None:
        # By a tensor: on a GPU, PyTorch would multiply by a number's reciprocal.
        logits = logits.float() / temperature.where(temperature > 0, 1)[:, None]
    return log_softmax(logits, dtype=torch.float32).gather(1, tokens)


def ranks_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """How many logits of each row are at least that of its token."""
    return (logits >= logits.gather(1, tokens[:, None])).sum(1)


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """[rows, count], from the most likely. A tie goes to the lower token, whereas `torch.topk`
    breaks it by the device, the batch and the count."""
    values, tokens = logits.topk(count)
    tokens, order = tokens.sort()
    tokens = tokens.gather(1, values.gather(1, order).argsort(stable=True, descending=True))
    # More tokens may have the last value than there is room for.
    last, width = values[:, -1:], logits.shape[1]
    every = torch.arange(width, dtype=torch.int32, device=logits.device)
    tied = every.where(logits == last, width - 1).topk(count, largest=False).values
    place = every[:count] - (values != last).sum(1, keepdim=True)
    return tokens.where(place < 0, tied.gather(1, place.clamp(min=0)))


def with_repetition_penalty(logits: Tensor, penalty: Tensor) -> Tensor:
    """Of fp32 logits[rows, n] whose tokens have appeared, and penalty[rows or 1, 1]."""
    return torch.where(logits > 0, logits / penalty, logits * penalty)
