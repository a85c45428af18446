"""From a model's mask, positions and cache to the keys that each token sees.

Nothing here waits for the device or branches on a value, so it compiles and can be captured.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, StaticCache

from ._attention import RealKeys, keys_of_mask
from ._attention_steps import Keys

_POSITIONAL = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
)


def cache_in(arguments: dict[str, Any]) -> Any:
    """transformers has had two names for it."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def _packed_keys(positions: Tensor) -> Keys:
    """A sequence begins wherever a position does not follow the one before. There is an offset for
    every token, and those that are not needed make empty sequences at the end."""
    begins = F.pad(positions.diff() != 1, (1, 0), value=True).reshape(1, -1)
    tokens = begins.shape[1]
    order, counts = RealKeys.of(begins)
    is_needed = torch.arange(tokens, device=begins.device) < counts[0, -1]
    offsets = F.pad(order[0].where(is_needed, tokens), (0, 1), value=tokens)
    return Keys(cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def _masked_keys(mask: Tensor, batch: int, past: int | Tensor, slots: Tensor) -> Keys:
    tokens = slots.shape[0]
    if mask.dim() == 4:
        return keys_of_mask("forward", mask, batch, tokens, mask.shape[-1])
    least = tokens if isinstance(past, Tensor) else past + tokens
    if mask.dim() != 2 or mask.shape[0] not in (1, batch) or mask.shape[1] < least:
        raise RuntimeError(
            f"forward: attention_mask has shape {list(mask.shape)}; expected [{batch}, {least}], "
            "for the tokens in the cache and the new ones"
        )
    order, counts = RealKeys.of(mask.expand(batch, -1) != 0)
    seen = counts.index_select(1, slots.clamp(max=mask.shape[1] - 1))
    return Keys(key_end=seen[:, -1], key_order=order, keys_seen=seen)


def _check(model: Any, arguments: dict[str, Any], cache: Any) -> None:
    if cache is not None and not isinstance(cache, (DynamicCache, StaticCache)):
        raise RuntimeError(
            f"forward: the cache is a {type(cache).__name__}; samebits takes a DynamicCache or a "
            "StaticCache"
        )
    if cache is not None and any(cache.is_sliding):
        raise RuntimeError("forward: the cache has a sliding window, which samebits does not take")
    if arguments.get("output_attentions"):
        raise RuntimeError("forward: output_attentions=True; samebits never writes those weights")
    if arguments.get("is_causal") is False:
        raise RuntimeError("forward: is_causal=False; a converted model is causal")
    if model.training and model.config.attention_dropout:
        raise RuntimeError(
            f"forward: attention_dropout={model.config.attention_dropout} in training; random bits "
            "cannot be the same bits"
        )


def prepare(
    model: Any, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]] | None:
    """The hook before the base model's `forward`, which hands `samebits_keys` on to the layers."""
    arguments = {_POSITIONAL[i]: value for i, value in enumerate(positional)} | named
    x = arguments.get("input_ids")
    x = arguments.get("inputs_embeds") if x is None else x
    if x is None:
        return None  # the model says what is missing
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, dict):
        mask = mask["full_attention"]
    cache = cache_in(arguments)
    _check(model, arguments, cache)

    batch, tokens = x.shape[:2]
    past = 0 if cache is None else cache.get_seq_length()
    slots = torch.arange(tokens, device=x.device) + past
    if x.numel() == 0:
        keys = Keys()
    elif mask is not None:
        keys = _masked_keys(mask.to(x.device), batch, past, slots)
    elif cache is not None:
        keys = Keys(key_end=(slots[-1:] + 1).expand(batch))
    elif positions is not None:
        keys = _packed_keys(positions.to(x.device).expand(batch, tokens))
    else:
        keys = Keys()
    if positions is None:
        positions = slots[None] if keys.keys_seen is None else (keys.keys_seen - 1).clamp(min=0)
    # transformers takes a mask of four dimensions to be ready, and so makes none.
    no_mask = slots.new_empty(0, 0, 0, 0)
    return (), arguments | {
        "attention_mask": no_mask,
        "position_ids": positions,
        "samebits_keys": keys,
    }


def mask_for_static_cache(attention_mask: Tensor | None, **arguments: Any) -> Tensor | None:
    """`generate` asks for this before each step. One width for all steps means one compilation."""
    if attention_mask is None:
        return None
    room = cache_in(arguments).layers[0].max_cache_len
    return F.pad(attention_mask, (0, room - attention_mask.shape[1]))
