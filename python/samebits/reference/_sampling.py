"""Drawing tokens, and scoring them."""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ._numbers import _constant, exp, fma, log, row_sum
from ._products import chain, linear
from ._rows import log_softmax, softcap_backward
from ._rows import softcap as capped

__all__ = [
    "gumbel",
    "logprobs",
    "logprobs_backward",
    "random_words",
    "sample",
    "token_logprobs_backward",
]


def random_words(seed: int, position: int, count: int) -> np.ndarray:
    """32 bits for each of `count` tokens, from Philox4x32-10. The key is the seed, and tokens
    4 * i to 4 * i + 3 are the result for the counter (i, 0, position)."""
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    key = np.array(divmod(seed % 2**64, 2**32)[::-1], np.uint64)
    words = np.zeros((4, -(-count // 4)), np.uint64)
    words[0] = np.arange(words.shape[1])
    words[3], words[2] = divmod(position % 2**64, 2**32)
    for _ in range(10):
        a, b = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        mixed = b >> half ^ words[1] ^ key[0], a >> half ^ words[3] ^ key[1]
        words = np.stack([mixed[0], b & low, mixed[1], a & low])
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint64) & low
    return words.T.reshape(-1)[:count].astype(np.int64)


def gumbel(words: np.ndarray) -> Tensor:
    """-log(-log(1 - u)), where u is (word + 1/2) / 2^32 and stays below 1."""
    u = fma(torch.from_numpy(words).float(), _constant("0x1p-32"), _constant("0x1p-33"))
    u = u.minimum(_constant("0x1.fffffep-1"))
    return -log(torch.where(u < 2**-10, fma(0.5 * u, u, u), -log(1 - u)))


def sample(
    logits: Tensor,
    seed: int,
    position: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[int, Tensor]:
    """A token of logits[vocabulary], and its log-probability."""
    divisor, share, ratio = torch.tensor([temperature, top_p, min_p], dtype=torch.float32)
    logits = logits.float()
    tempered = logits / divisor if divisor > 0 else logits
    logprobs, shifted = log_softmax(tempered), tempered - tempered.max()
    keys = logits.masked_fill(logits.isnan(), -torch.inf)
    if divisor > 0 and not logprobs.isnan().any():
        floor = log(ratio[None]) if ratio >= 2**-126 else -torch.inf
        kept = logits[shifted >= floor].sort(descending=True).values[: max(top_k, 0) or None]
        if share < 1:
            masses = exp(shifted)
            enough = share * row_sum(masses * (logits >= kept[-1]))

            def is_needless(i: int) -> bool:
                return bool(row_sum(masses * (logits > kept[i])) >= enough)

            kept = kept[: bisect.bisect_left(range(len(kept)), True, lo=1, key=is_needless)]
        keys = shifted + gumbel(random_words(seed, position, len(logits)))
        keys = keys.masked_fill(logits < kept[-1], -torch.inf)
    token = int(keys.argmax())  # the first of the largest
    return token, logprobs[token]


def _tempered(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    divisor = torch.tensor([temperature or 1.0], dtype=torch.float32)
    return logits.float() / divisor, divisor


def logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its token, which is 0 for -100, and its entropy."""
    tempered, _ = _tempered(logits, temperature)
    shifted = tempered - tempered.amax(1, keepdim=True)
    masses = exp(shifted)
    total, weighted = row_sum(masses), row_sum((masses * shifted).where(masses != 0, 0))
    own = log_softmax(tempered).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return own.where(tokens >= 0, 0), (log(total) - weighted / total)[:, 0]


def logprobs_backward(
    gradients: Sequence[Tensor], logits: Tensor, tokens: Tensor, temperature: float = 1.0
) -> Tensor:
    """That of the logits in fp32, from those of one or both results of `logprobs`."""
    tempered, divisor = _tempered(logits, temperature)
    every, entropy, of_entropy = log_softmax(tempered), torch.zeros(1), torch.zeros(1)
    of_own = gradients[0].where(tokens >= 0, 0)[:, None] / divisor
    if len(gradients) > 1:
        entropy = logprobs(logits, tokens, temperature)[1][:, None]
        of_entropy = gradients[1][:, None] / divisor
    probabilities = exp(every)
    weights = fma(of_entropy, (every + entropy).where(probabilities != 0, 0), of_own)
    is_token = torch.arange(logits.shape[1]) == tokens[:, None]
    return fma(-probabilities, weights, of_own.where(is_token, 0))


def _in_blocks(x: Tensor, w: Tensor, size: int) -> Tensor:
    """A chain for each block of K, added in order in fp32."""
    first, *others = map(chain, x.split(size, 1), w.split(size, 1))
    return sum(others, first).to(x.dtype)


def token_logprobs_backward(
    gradients: Sequence[Tensor],
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    head_dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Those of hidden[M, K] and of the head's weight, whose `linear` is the logits."""
    logits = linear(hidden, weight, out_dtype=head_dtype)
    if softcap is None:
        of_logits = logprobs_backward(gradients, logits, tokens, temperature).to(hidden.dtype)
    else:
        of_capped = logprobs_backward(gradients, capped(logits, softcap), tokens, temperature)
        of_logits = softcap_backward(of_capped.to(logits.dtype), logits, softcap, hidden.dtype)
    return _in_blocks(of_logits, weight.T, 16384), _in_blocks(of_logits.T, hidden.T, 8192)
