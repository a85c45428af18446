"""Takes the place of the fused head that TRL gives a model."""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from ..._torch_compat import unwrapped
from ...nn._state import whole
from ...ops._logprobs import IGNORED, token_logprobs
from ..transformers._adapters import in_use


def head_of(model: Any) -> Any:
    """If peft trains a copy of the head, that copy while its adapter is on."""
    return in_use(unwrapped(model.get_output_embeddings()))


def _scores(model: Any, temperature: float, labels: Tensor, **inputs: Any) -> Any:
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    head, labels = head_of(model), labels[:, 1:]
    is_scored = labels != IGNORED
    results = token_logprobs(
        hidden[is_scored],
        whole(head.weight).to(hidden.dtype),
        labels[is_scored],
        temperature=temperature,
        return_entropy=True,
        head_dtype=head._out_dtype,
    )
    zeros = torch.zeros_like(labels, dtype=torch.float32)
    logprobs, entropies = (zeros.masked_scatter(is_scored, x) for x in results)
    return FusedCausalLMOutput(log_probs=logprobs, entropy=entropies, label_mask=is_scored)


def add_scoring(model: Any, temperature: float) -> None:
    """It is a mode of `forward`, since DDP and FSDP2 have to see the call."""

    @functools.wraps(type(model).forward)
    def forward(self: Any, *arguments: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if fused_lm_head:
            return _scores(self, temperature, *arguments, **options)
        return type(self).forward(self, *arguments, **options)

    model.forward = types.MethodType(forward, model)
