"""Holds a completion against the model's own logits."""

import collections
import ctypes
import dataclasses
import decimal
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models._penalties import penalize
from ..models._scores import logprobs_at, top_tokens
from ..ops._sampling import sample
from ._completions import Claim, Completion

# What vLLM writes in the place of anything lower.
_FLOOR = -9999.0
_FILTERS = "temperature", "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "frequency_penalty", "presence_penalty"


class Mismatch(NamedTuple):
    position: int
    #: "token" or "logprob".
    kind: str
    token: int | None
    served: float
    expected: float


@dataclasses.dataclass
class Counts:
    completions: int = 0
    logprobs: int = 0
    tokens: int = 0
    #: Those of the tokens whose draw could be repeated.
    draws: int = 0
    failed_requests: int = 0

    def add(self, completion: Completion, draws: int) -> None:
        self.completions += 1
        self.logprobs += len(completion.claims)
        self.tokens += len(completion.tokens)
        self.draws += draws


def _as_fp32(value: float) -> float:
    return ctypes.c_float(value).value


def _may_be_rounded(wrong: Mismatch) -> bool:
    last_place = decimal.Decimal(repr(wrong.served)).as_tuple().exponent
    return isinstance(last_place, int) and abs(wrong.served - wrong.expected) <= 10.0**last_place


class Judge:
    """Of one completion. Row i of the logits is for the token at position i + 1."""

    def __init__(self, completion: Completion, defaults: dict[str, Any], vocabulary: int) -> None:
        own = self._own = completion
        self.text, self._settings = own.prompt + own.tokens, own.settings(defaults)
        self._named = own.request.get("logprob_token_ids") or []
        self._allowed = own.request.get("allowed_token_ids") or []
        self._claims: dict[int, list[Claim]] = collections.defaultdict(list)
        for claim in own.claims:
            self._claims[claim.position].append(claim)
        claimed = (claim.token or 0 for claim in own.claims)
        for token in (*self.text, *claimed, *self._named, *self._allowed, *own.biases):
            if not 0 <= token < vocabulary:
                raise ValueError(f"it has token {token}, and the model has {vocabulary} tokens")
        if any(not 0 < position <= len(self.text) for position in self._claims):
            raise ValueError("there are more log-probabilities than tokens")
        can_draw = own.seed is not None or self._settings["temperature"] == 0
        # Before min_tokens, the server bans its own list of tokens that would end the text.
        first = len(own.prompt) + (own.request.get("min_tokens") or 0)
        self.drawn = (
            range(first, len(self.text)) if can_draw and not own.is_constrained else range(0)
        )
        if own.tokens and not (own.claims or self.drawn):
            raise ValueError(
                'there is nothing to check; ask the server for "logprobs", or SGLang\'s /generate '
                'for "return_logprob"'
            )
        #: The positions that have anything to check.
        self.positions = sorted({*self._claims, *self.drawn})

    def _wrong_logprobs(self, positions: list[int], logits: Tensor) -> Iterator[Mismatch]:
        claims = [self._claims.get(position, []) for position in positions]
        width, given = max(map(len, claims)), len(self._own.prompt)
        tokens = [[c.token or 0 for c in row] + [0] * (width - len(row)) for row in claims]
        asked = torch.tensor(tokens, dtype=torch.int64, device=logits.device)
        if any(claim.token is None for row in claims for claim in row):
            own = asked.new_tensor([[self.text[i], *self._named] for i in positions])
            asked = torch.cat([asked, own, top_tokens(logits, min(width, logits.shape[1]))], 1)
        temperature = [self._settings["temperature"] if i >= given else 1 for i in positions]
        found = logprobs_at(logits, asked, logits.new_tensor(temperature, dtype=torch.float32))
        for row, scores in zip(claims, found.tolist(), strict=True):
            for (position, token, served), expected in zip(row, scores, strict=False):
                if token is None:
                    expected = min(scores[width:], key=lambda x: abs(max(x, _FLOOR) - served))
                is_same = served == expected or _as_fp32(served) == expected
                if not (is_same or served == _FLOOR >= expected):
                    yield Mismatch(position, "logprob", token, served, expected)

    def _processed(self, logits: Tensor, positions: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        if self._allowed:
            kept = logits[:, self._allowed]
            logits.fill_(-torch.inf)[:, self._allowed] = kept
        if biases := self._own.biases:
            logits[:, list(biases)] += logits.new_tensor(list(biases.values()))
        if (penalties := [self._settings[name] for name in _PENALTIES]) != [1, 0, 0]:
            tokens = positions.new_tensor(self.text).expand(len(logits), -1)
            given = positions.new_tensor([len(self._own.prompt)])
            penalize(logits, tokens, given, positions, logits.new_tensor([penalties]))
        return logits

    def _wrong_tokens(self, positions: list[int], logits: Tensor) -> Iterator[Mismatch]:
        drawn = [position for position in positions if position in self.drawn]
        if not drawn:
            return
        places = torch.tensor(drawn, device=logits.device)
        tokens, _ = sample(
            self._processed(logits[-len(drawn) :], places),
            torch.full_like(places, self._own.seed or 0),
            places - 1,
            **{name: self._settings[name] for name in _FILTERS},
        )
        for position, token in zip(drawn, tokens.tolist(), strict=True):
            if token != self.text[position]:
                yield Mismatch(position, "token", self.text[position], self.text[position], token)

    def first_mismatch(self, pieces: Iterable[tuple[list[int], Tensor]]) -> Mismatch | None:
        """`pieces` are `positions` in order, with their logits. A server's numbers are all fp32, so
        any other has been rounded since, and only a larger error than that counts."""
        rounded = [c.logprob for c in self._own.claims if _as_fp32(c.logprob) != c.logprob]
        is_unsure = False
        for piece in pieces:
            wrong = [*self._wrong_tokens(*piece), *self._wrong_logprobs(*piece)]
            sure = [
                x for x in wrong if not (rounded and x.kind == "logprob" and _may_be_rounded(x))
            ]
            if sure:
                return min(sure, key=lambda mismatch: mismatch.position)
            is_unsure |= bool(wrong)
        if is_unsure:
            raise ValueError(
                f"its log-probabilities have been rounded, as to {rounded[0]!r}; save the server's "
                "JSON as it is, with all its digits"
            )
        return None
