"""What a host works out from logits beside the token that it draws. Each step is exact, or one IEEE
operation, so the results are the same in any batch and on any device."""

import torch
from torch import Tensor

from ..ops._reductions import log_softmax

# Rows are taken a few at a time, since the temporaries are several times the logits' size.
_LOGITS_AT_ONCE = 1 << 24


def pieces(rows: int, vocabulary: int) -> list[slice]:
    """At least one."""
    step = max(_LOGITS_AT_ONCE // vocabulary, 1)
    return [slice(first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]


def logprobs_at(logits: Tensor, tokens: Tensor, temperature: Tensor | None = None) -> Tensor:
    """Those that `sample` gives, for tokens[rows, n] and temperature[rows]."""

    def of_rows(rows: slice) -> Tensor:
        own = logits[rows]
        if temperature is not None:
            # By a tensor: on a GPU, PyTorch would multiply by a number's reciprocal.
            own = own.float() / temperature[rows].where(temperature[rows] > 0, 1)[:, None]
        return log_softmax(own, dtype=torch.float32).gather(1, tokens[rows])

    return torch.cat([of_rows(rows) for rows in pieces(*logits.shape)])


def ranks_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """How many logits of each row are at least that of its token."""
    own = logits.gather(1, tokens[:, None])
    return torch.cat([(logits[rows] >= own[rows]).sum(1) for rows in pieces(*logits.shape)])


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


def with_top_tokens(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """[rows, 1 + count]: each row's token, and then its most likely ones."""
    if count == 0:
        return tokens[:, None]
    top = torch.cat([top_tokens(logits[rows], count) for rows in pieces(*logits.shape)])
    return torch.cat([tokens[:, None], top], 1)
