"""What a server says that it did, whatever the form in which it said so."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

_PLAIN = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
# With any of these, the server masks or changes logits in ways that only it can repeat.
_CONSTRAINTS = (
    "bad_words custom_logit_processor ebnf json_schema logits_processors max_thinking_tokens "
    "regex structural_tag structured_outputs thinking_token_budget"
)


class Claim(NamedTuple):
    """That a token has this log-probability at a position, which counts from the prompt's start."""

    position: int
    #: None for one of the most likely, if the server has not said which.
    token: int | None
    logprob: float


class Dialect(NamedTuple):
    """How a server reads a request's settings."""

    #: Those that it takes from generation_config.json, if a request leaves them out.
    from_checkpoint: tuple[str, ...] = ()
    #: A temperature below this is greedy, unless it is first raised to the next.
    greedy_below: float = 1e-6
    least_temperature: float = 0.0
    largest_bias: float = float("inf")
    unseeded: int | None = None


VLLM = Dialect(tuple(_PLAIN), 1e-5, 0.01, 100.0, -1)
SGLANG = Dialect()
SGLANG_CHAT = Dialect(tuple(_PLAIN)[:5])


def number(value: Any, name: str, kinds: Any = (int, float)) -> Any:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise ValueError(
            f"{name} is {value!r:.40}; expected {'an integer' if kinds is int else 'a number'}"
        )
    return value


@dataclasses.dataclass(frozen=True)
class Completion:
    #: Which of its response's it is, and which of its prompt's.
    choice: int
    sibling: int
    prompt: list[int]
    tokens: list[int]
    claims: list[Claim]
    #: With the names of the OpenAI API and its extensions.
    request: Mapping[str, Any]
    dialect: Dialect

    def settings(self, checkpoints: Mapping[str, Any]) -> dict[str, Any]:
        """The numbers that the server sampled with."""
        taken = {name: checkpoints.get(name) for name in self.dialect.from_checkpoint}
        found = dict(_PLAIN)
        for source in taken, self.request:
            found |= {n: number(source[n], n) for n in _PLAIN if source.get(n) is not None}
        if (asked := found["temperature"]) > 0:
            raised = max(asked, self.dialect.least_temperature)
            found["temperature"] = raised if raised >= self.dialect.greedy_below else 0.0
        return found | {"top_k": int(found["top_k"])}

    @property
    def seed(self) -> int | None:
        if (seed := self.request.get("seed")) in (None, self.dialect.unseeded):
            return None
        return int(number(seed, "seed", int) + self.sibling + 2**63) % 2**64 - 2**63

    @property
    def biases(self) -> dict[int, float]:
        given, most = self.request.get("logit_bias") or {}, self.dialect.largest_bias
        return {int(t): max(-most, min(number(x, "logit_bias"), most)) for t, x in given.items()}

    @property
    def is_constrained(self) -> bool:
        own = self.request
        has_form = (own.get("response_format") or {}).get("type", "text") != "text"
        calls_tools = own.get("tools") and own.get("tool_choice") != "none"
        return bool(has_form or calls_tools or any(map(own.get, _CONSTRAINTS.split())))
