"""A converted model's `loss`, with the arithmetic of `samebits.token_logprobs`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ...ops import _reductions
from ...ops._logprobs import IGNORED, logprobs_of


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Takes what transformers' own does."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    tokens = shift_labels.to(logits.device).flatten()
    is_ignored = tokens == ignore_index
    logprobs = logprobs_of(logits.reshape(-1, vocab_size), tokens.masked_fill(is_ignored, IGNORED))
    count = (~is_ignored).sum() if num_items_in_batch is None else num_items_in_batch
    if not isinstance(count, Tensor):  # on a GPU, PyTorch would multiply by a number's reciprocal
        count = logprobs.new_full((), count)
    return -_reductions.sum(logprobs) / count.to(logits.device, torch.float32)


def adapt(model: Any) -> None:
    """A loss that the user has set is kept."""
    is_causal = (
        LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM") is ForCausalLMLoss
    )
    if hasattr(model, "lm_head") and is_causal and model.loss_function is ForCausalLMLoss:
        model.loss_function = causal_loss
