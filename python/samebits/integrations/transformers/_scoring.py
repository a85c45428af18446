"""Has one call of a converted model give log-probabilities in its logits' place. The call goes
through every wrapper as usual, so DDP, FSDP2 and peft do their parts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn import Linear
from ...nn._accumulator import accumulator_of
from ...nn._matrix_terms import HeadTerms, MatrixTerms
from ...ops._exact_sums import with_receiver
from ...ops._logprobs import IGNORED, token_logprobs
from ...ops._registration import receiver_of


def _heads(model: Any) -> list[Linear]:
    """peft may have copies of the head."""
    named = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    heads = [m for name, m in named if "lm_head" in name.split(".") and isinstance(m, Linear)]
    if not heads or any(head.bias is not None or head.quant for head in heads):
        raise RuntimeError(
            f"token_logprobs: the model is a {type(model).__name__}; expected a converted model "
            "whose lm_head has a plain weight and no bias"
        )
    return heads


def _score(
    head: Linear,
    tokens: Tensor,
    temperature: float | Tensor,
    wants_entropy: bool,
    cap: float | None,
    x: Tensor,
    *,
    _weight: Tensor | None = None,
) -> Tensor:
    """The head's `forward`. It stacks its results, and spends nothing on ignored tokens."""
    if x.shape[:-1] != tokens.shape:
        raise RuntimeError(
            f"token_logprobs: the head is given {list(x.shape[:-1])} positions for "
            f"{list(tokens.shape)} tokens; leave out logits_to_keep, and learned prompts"
        )
    tokens = tokens.to(x.device)
    is_scored = tokens != IGNORED
    if isinstance(temperature, Tensor):
        temperature = temperature.to(x.device).expand(tokens.shape)[is_scored]
    weight, accumulator = head._operand(_weight), accumulator_of(head)
    if accumulator:
        terms = MatrixTerms(accumulator, head, x, receiver_of(_weight) or ())
        receiver = HeadTerms(terms, is_scored.flatten().nonzero()[:, 0])
        weight = with_receiver(weight, receiver if terms.is_trained else None)
    found = token_logprobs(  # type: ignore[call-overload]
        x[is_scored],
        weight,
        tokens[is_scored],
        temperature=temperature,
        return_entropy=wants_entropy,
        head_dtype=head._out_dtype,
        softcap=cap,
    )
    zeros = torch.zeros_like(tokens, dtype=torch.float32)
    parts = found if wants_entropy else (found,)
    stacked = torch.stack([zeros.masked_scatter(is_scored, part) for part in parts], -1)
    if accumulator:
        accumulator.watch_padding(stacked, terms.sequences)
        return stacked.where(is_scored[..., None], 0)  # which stops the other positions' gradients
    return stacked


def scores(
    model: Any,
    call: Callable[[], Any],
    labels: Tensor,
    temperature: float | Tensor,
    wants_entropy: bool,
) -> tuple[Tensor, ...]:
    """Of `labels[:, 1:]`, and their entropies if those are wanted. `call` runs the model."""
    tokens = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    with contextlib.ExitStack() as patches:
        heads, cap = _heads(model), None
        for owner in (module for module in model.modules() if hasattr(type(module), "_capped")):
            cap = owner.config.final_logit_softcapping
            patches.enter_context(mock.patch.object(owner, "_capped", lambda found: found))
        for head in heads:
            forward = functools.partial(_score, head, tokens, temperature, wants_entropy, cap)
            patches.enter_context(mock.patch.object(head, "forward", forward))
        found: Tensor = call().logits
    if found.dtype != torch.float32:
        raise RuntimeError(
            f"token_logprobs: a wrapper has rounded the results to {found.dtype}; leave "
            "output_dtype out of FSDP2's MixedPrecisionPolicy"
        )
    return found[:, :-1].unbind(-1)


def of_text(
    model: Any,
    input_ids: Tensor,
    labels: Tensor | None,
    temperature: float | Tensor,
    wants_entropy: bool,
    inputs: dict[str, Any],
) -> tuple[Tensor, ...]:
    labels = input_ids if labels is None else labels
    if input_ids.dim() != 2 or labels.shape != input_ids.shape:
        raise RuntimeError(
            f"token_logprobs: input_ids has shape {list(input_ids.shape)} and labels "
            f"{list(labels.shape)}; expected both to be [batch, tokens]"
        )
    if isinstance(temperature, Tensor) and temperature.shape not in ((), (len(labels), 1)):
        raise RuntimeError(
            f"token_logprobs: temperature has shape {list(temperature.shape)}; expected [batch, 1]"
        )
    if (mask := inputs.get("attention_mask")) is not None and mask.shape == labels.shape:
        is_padding = (mask == 0).to(labels.device)
        labels = labels.masked_fill(is_padding | is_padding.roll(1, 1), IGNORED)
    call = functools.partial(model, input_ids=input_ids, **{"use_cache": False} | inputs)
    return scores(model, call, labels, temperature, wants_entropy)
