"""Log-probabilities of given and of top tokens, in the form that vLLM returns."""

from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from ...models._scores import logprobs_at, ranks_of, with_top_tokens


def scores(
    logits: Tensor, tokens: Tensor, logits_mode: bool, temperature: Tensor | None = None
) -> LogprobsTensors:
    """Of tokens[rows, n], whose first column is ranked. With `logits_mode` they are logits."""
    ranks = ranks_of(logits, tokens[:, 0])
    if logits_mode:
        return LogprobsTensors(tokens, logits.gather(1, tokens).float(), ranks)
    return LogprobsTensors(tokens, logprobs_at(logits, tokens, temperature), ranks)


def prompt_scores(logits: Tensor, count: int, tokens: Tensor, logits_mode: bool) -> LogprobsTensors:
    return scores(logits, with_top_tokens(logits, tokens, count), logits_mode)
