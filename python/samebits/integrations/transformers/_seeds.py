"""`generate(..., seeds=...)`, which draws each token with `samebits.sample`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from ...models._penalties import with_repetition_penalty
from ...ops._sampling import sample
from ._override import Override

# What `sample` and `_Draw` do in their place.
_REPLACED = (
    logits_process.MinPLogitsWarper,
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
)
# The settings that seeds cannot be used with, and the values that turn them off.
_REFUSED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "watermarking_config": None,
}


class _Draw:
    """The last logits processor. It leaves only the token that it draws, with its log-probability,
    so transformers' own sampling has no choice."""

    def __init__(self, seeds: Tensor, config: Any, real: Tensor, prompt_length: int) -> None:
        """`real` is the prompt's mask, and the first `input_ids` are its last `prompt_length`."""
        self._seeds, self._prompt_length = seeds.to(real.device), prompt_length
        self._last_positions = real.sum(1) - 1
        self._is_padding = ~real[:, real.shape[1] - prompt_length :]
        self._penalty = config.repetition_penalty or 1
        self._settings = {
            name: value
            for name in ("temperature", "top_k", "top_p", "min_p")
            if (value := getattr(config, name)) is not None
        }
        if not config.do_sample:
            self._settings = {"temperature": 0}

    def _penalized(self, tokens: Tensor, scores: Tensor) -> Tensor:
        is_padding = torch.zeros_like(tokens, dtype=torch.bool)
        is_padding[:, : self._prompt_length] = self._is_padding
        seen = tokens.where(~is_padding, tokens[:, -1:])
        penalty = scores.new_full((1, 1), self._penalty)
        return scores.scatter(1, seen, with_repetition_penalty(scores.gather(1, seen), penalty))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._penalty != 1:
            scores = self._penalized(input_ids, scores)
        positions = self._last_positions + (input_ids.shape[1] - self._prompt_length)
        seeds, positions = self._seeds.to(scores.device), positions.to(scores.device)
        tokens, logprobs = sample(scores, seeds, positions, **self._settings)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], logprobs[:, None])


def _generation_config(
    model: Any, given: Any, *, seeds: Sequence[int] | Tensor | None = None, **options: Any
) -> Any:
    """It is given `generate`'s keywords, and returns a config for that call alone."""
    if seeds is None:
        return type(model)._prepare_generation_config(model, given, **options)
    values = torch.as_tensor(seeds)
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"generate: seeds={seeds!r}; expected an integer for each row")
    if given is None:
        options.setdefault("do_sample", True)
    elif given.do_sample is None:  # transformers warns of a setting beside a config
        given = copy.copy(given)
        given.do_sample = True
    config, others = _generation_config(model, given, **options)
    if config.cache_implementation == "paged":
        raise RuntimeError("generate: cache_implementation='paged' does not work with seeds")
    for name, off in _REFUSED.items():
        if (value := getattr(config, name, None)) not in (None, off):
            raise RuntimeError(f"generate: {name}={value!r} does not work with seeds; pass {off}")
    config.samebits_seeds = values.tolist()
    return config, others


def _real_tokens(inputs: dict[str, Any], tokens: Tensor, copies: int) -> Tensor:
    """The mask of the prompts, each of which is there `copies` times."""
    mask: Tensor | None = inputs.get("attention_mask")
    if mask is not None:
        return mask != 0
    shape = len(tokens) * copies, tokens.shape[1]  # of tokens or embeddings
    return torch.ones(shape, dtype=torch.bool, device=tokens.device)


def _logits_processors(model: Any, *arguments: Any, **options: Any) -> Any:
    processors = type(model)._get_logits_processor(model, *arguments, **options)
    config, prompts = options["generation_config"], options["encoder_input_ids"]
    if not hasattr(config, "samebits_seeds"):
        return processors
    seeds, copies = torch.tensor(config.samebits_seeds), config.num_return_sequences or 1
    if len(seeds) != len(prompts):
        raise RuntimeError(f"generate: there are {len(seeds)} seeds for {len(prompts)} rows")
    seeds = (seeds[:, None] + torch.arange(copies)).flatten()
    real = _real_tokens(options["model_kwargs"], prompts, copies)
    users = options["logits_processor"]
    kept: list[Any] = [p for p in processors if p in users or not isinstance(p, _REPLACED)]
    draw = _Draw(seeds, config, real, options["input_ids_seq_length"])
    return logits_process.LogitsProcessorList([*kept, draw])


def adapt(model: Any) -> None:
    if hasattr(model, "generate"):
        model._prepare_generation_config = Override(model, _generation_config)
        model._get_logits_processor = Override(model, _logits_processors)
