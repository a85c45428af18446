"""Takes the place of the fused head that TRL gives a model."""

import functools
import types
from typing import Any

from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from ...ops._logprobs import IGNORED
from ..transformers._scoring import scores


def _scores(model: Any, temperature: float, labels: Tensor, **inputs: Any) -> Any:
    outputs = []

    def call() -> Any:
        outputs.append(type(model).forward(model, **inputs | {"use_cache": False}))
        return outputs[0]

    logprobs, entropies = scores(model, call, labels, temperature, wants_entropy=True)
    return FusedCausalLMOutput(
        log_probs=logprobs,
        entropy=entropies,
        label_mask=labels[:, 1:] != IGNORED,
        aux_loss=getattr(outputs[0], "aux_loss", None),
    )


def add_scoring(model: Any, temperature: float) -> None:
    """It is a mode of `forward`, since DDP and FSDP2 have to see the call."""

    @functools.wraps(type(model).forward)
    def forward(self: Any, *arguments: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if fused_lm_head:
            return _scores(self, temperature, *arguments, **options)
        return type(self).forward(self, *arguments, **options)

    model.forward = types.MethodType(forward, model)
