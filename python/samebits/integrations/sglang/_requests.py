"""A request's settings, from its arrival to the step that samples for it."""

import copy
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# SGLang's own bound, below which a temperature is greedy.
_LEAST_TEMPERATURE = 1e-6


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Without waiting for the step that the device is running."""
    own = torch.as_tensor(values, dtype=dtype)
    return own.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else own


def admit(request: Any, settings: Any, preferred: dict[str, Any] | None) -> None:
    """`settings` are what SGLang has made of the request's. It turns a temperature of 0 into a
    top-k of 1, which would keep every token that ties."""
    for is_asked, what in (
        (request.contains_mm_input(), "samebits serves text only"),
        ((settings.beam_width or 1) > 1, "beam search needs SGLang's own sampler"),
        (request.return_sampling_mask, "return_sampling_mask needs SGLang's own sampler"),
        (request.positional_embed_overrides, "embed overrides need SGLang's own layers"),
    ):
        if is_asked:
            raise ValueError(f"samebits: {what}")
    asked = ((preferred or {}) | request.sampling_params).get("temperature")
    if asked is not None and asked < _LEAST_TEMPERATURE:
        settings.temperature = 0.0
    if settings.sampling_seed is None:
        settings.sampling_seed = secrets.randbits(63)


def take_seed(request: Any) -> None:
    """The n completions of a request share its settings. Each gets the next seed, as in vLLM."""
    shared = request.sampling_params
    if shared.sampling_seed is not None:
        request.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1 + 2**63) % 2**64 - 2**63


def _stop_tokens(request: Any) -> set[int]:
    words = request.tokenizer
    own = () if words is None else (words.eos_token_id, *(words.additional_stop_token_ids or ()))
    stops = {*own, *(request.sampling_params.stop_token_ids or ()), *(request.eos_token_ids or ())}
    return stops - {None}


class Rows:
    """What a step's sampler needs of its requests, which may have moved on by the time it runs.

    SGLang's own penalties count tokens as steps go by. They miss the token that is still on its
    way, and start again when a request is retracted, so they depend on the load."""

    def __init__(self, requests: Sequence[Any], lengths: Sequence[int]) -> None:
        self.seeds = [request.sampling_params.sampling_seed or 0 for request in requests]
        #: Rows and tokens, for requests that may not stop yet.
        self.banned: list[tuple[int, int]] = []
        #: For each row that has penalties: those, and the length of its prompt.
        self.penalized: dict[int, tuple[tuple[float, ...], int]] = {}
        histories = []
        for row, (request, length) in enumerate(zip(requests, lengths, strict=True)):
            own, given = request.sampling_params, len(request.origin_input_ids)
            if length - given < own.min_new_tokens > 0:
                self.banned += [(row, token) for token in _stop_tokens(request)]
            penalties = own.repetition_penalty, own.frequency_penalty, own.presence_penalty
            if penalties != (1, 0, 0):
                self.penalized[row] = penalties, given
                parts = (
                    np.asarray(x, np.int32) for x in (request.origin_input_ids, request.output_ids)
                )
                histories.append(np.concatenate(list(parts))[: length - 1])
        #: Those rows' tokens, but for the last of each, which only the device may have yet.
        self.tokens = np.zeros((len(histories), max(map(len, histories), default=0) + 1), np.int32)
        for tokens, history in zip(self.tokens, histories, strict=True):
            tokens[: len(history)] = history
