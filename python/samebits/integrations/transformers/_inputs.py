"""From a model's mask, positions and cache to the keys that each token sees.

It compiles and can be captured. Only a call that is not captured ever waits for the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, StaticCache

from ..._torch_compat import has_hooks, unwrapped
from ...distributed._group import Group
from ...nn._accumulator import accumulator_of
from ...ops._attention import RealKeys, keys_of_mask
from ...ops._attention_steps import Keys
from ...ops._library import can_read, require
from . import _exact
from ._drift import SharedWeights
from ._packing import packed_step, sequence_begins
from ._states import Sequences, past_of
from ._step import Step, cache_in, refuse_packed_cache, require_alike
from ._windows import use_rings

_POSITIONAL = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
)
# Conversion builds these into the modules. A later change would be saved, but have no effect.
_BUILT_IN = ("samebits_longrope", "sliding_window")


def record_settings(model: Any) -> None:
    model._samebits_settings = {name: getattr(model.config, name, None) for name in _BUILT_IN}


def _check_mask(mask: Tensor, batch: int, tokens: int, past: int | Tensor) -> None:
    least = tokens if isinstance(past, Tensor) else past + tokens
    fits = mask.dim() == 2 and mask.shape[0] in (1, batch) and mask.shape[1] >= least
    if not fits and mask.dim() != 4:
        raise RuntimeError(
            f"forward: attention_mask has shape {list(mask.shape)}; expected [{batch}, {least}], "
            "for the tokens in the cache and the new ones"
        )


def _masked_keys(mask: Tensor, batch: int, slots: Tensor) -> Keys:
    tokens = slots.shape[0]
    if mask.dim() == 4:
        return keys_of_mask("forward", mask, batch, tokens, mask.shape[-1])
    order, counts = RealKeys.of(mask.expand(batch, -1) != 0)
    seen = counts.index_select(1, slots.clamp(max=mask.shape[1] - 1))
    return Keys(key_end=seen[:, -1], key_order=order, keys_seen=seen)


def _check(model: Any, arguments: dict[str, Any], cache: Any) -> None:
    if cache is not None and not isinstance(cache, (DynamicCache, StaticCache)):
        raise RuntimeError(
            f"forward: the cache is a {type(cache).__name__}; samebits takes a DynamicCache or a "
            "StaticCache"
        )
    if arguments.get("output_attentions"):
        raise RuntimeError("forward: output_attentions=True; samebits never writes those weights")
    if arguments.get("is_causal") is False:
        raise RuntimeError("forward: is_causal=False; a converted model is causal")
    for name, built in getattr(model, "_samebits_settings", {}).items():
        if (found := getattr(model.config, name, None)) != built:
            raise RuntimeError(
                f"forward: the config has {name}={found!r}, but had {built!r} when the model was "
                "converted; set it before converting"
            )
    for name in (
        ("attention_dropout", "resid_pdrop", "router_jitter_noise") if model.training else ()
    ):
        if rate := getattr(model.config, name, 0):
            raise RuntimeError(
                f"forward: {name}={rate} in training; random bits cannot be the same bits"
            )


def _check_positions(model: Any, positions: Tensor, slots: Tensor, mask: Tensor | None) -> None:
    if (longest := unwrapped(model.rotary_emb).longest) is None:
        return
    fits = positions.to(slots.device) < longest
    if mask is not None and mask.dim() == 2:
        fits = fits | (mask.index_select(1, slots.clamp(max=mask.shape[1] - 1)) == 0)
    require(
        fits.all(),
        f"forward: LongRoPE's short factors are for {longest} positions, and a switch would change "
        "the earlier tokens' bits. For longer sequences, set model.config.samebits_longrope='long' "
        "before converting",
    )


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """A multimodal model may give a position for each of an image's axes too."""
    if positions is None or positions.dim() != 3:
        return positions
    require(
        (positions == positions[:1]).all(),
        "forward: the axes of position_ids differ, as an image's do; a converted model takes text",
    )
    return positions[0]


def _real_tokens(mask: Tensor | None, batch: int, slots: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if mask.dim() == 4:
        raise RuntimeError(
            "forward: a mask of four dimensions cannot say which tokens linear attention's state "
            "takes in; give one of two dimensions, and position_ids for packed rows"
        )
    return mask.index_select(1, slots.clamp(max=mask.shape[1] - 1)).expand(batch, -1) != 0


def _is_being_captured(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not can_read(x)


def prepare(
    group: Group | None,
    model: Any,
    positional: tuple[Any, ...],
    named: dict[str, Any],
    *,
    shared: SharedWeights | None = None,
) -> tuple[tuple[()], dict[str, Any]] | None:
    """The hook before the base model's `forward`, which hands `samebits_step` on to the layers."""
    arguments = {_POSITIONAL[i]: value for i, value in enumerate(positional)} | named
    x = arguments.get("input_ids")
    x = arguments.get("inputs_embeds") if x is None else x
    if x is None:
        return None  # the model says what is missing
    mask = arguments.get("attention_mask")
    positions = arguments["position_ids"] = _text_positions(arguments.get("position_ids"))
    if isinstance(mask, dict):
        mask = mask["full_attention" if "full_attention" in mask else "sliding_attention"]
    cache = cache_in(arguments)
    _check(model, arguments, cache)
    if accumulator := accumulator_of(model):
        _exact.check_call(model, arguments, x, cache, mask)
        arguments["use_cache"] = False
    if cache is not None:
        use_rings(cache)

    batch, tokens = x.shape[:2]
    past = past_of(cache)
    slots = torch.arange(tokens, device=x.device) + past
    mask = None if mask is None or x.numel() == 0 else mask.to(x.device)
    if mask is not None:
        _check_mask(mask, batch, tokens, past)
    is_hybrid = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    refuse_packed_cache(cache, past, None if is_hybrid else mask)  # none can pick from a state
    begins = None if x.numel() == 0 else sequence_begins(arguments, x, mask, cache)
    places = slots[None]
    if begins is not None:
        step, places = packed_step(begins, mask, slots, cache)
        step.is_packed = can_read(begins)
    elif mask is not None:
        step = Step(_masked_keys(mask, batch, slots), slots, cache)
        if positions is None and step.keys.keys_seen is not None:
            places = (step.keys.keys_seen - 1).clamp(min=0)
    elif cache is not None and x.numel() > 0:
        step = Step(Keys(key_end=(slots[-1:] + 1).expand(batch)), slots, cache)
    else:
        step = Step(Keys(), slots, cache)
    step.past, step.mask = past, mask
    if accumulator:
        step.exact = accumulator.latest = _exact.sequences_of(x, begins, mask)
    if is_hybrid:
        real = _real_tokens(mask, batch, slots)
        step.sequences = Sequences((batch, tokens), real, step.keys.cu_seqlens_q, step.is_packed)
    positions = places if positions is None else positions
    _check_positions(model, positions, slots, mask)
    if group is not None and not _is_being_captured(x):
        hidden = slots.new_zeros(0) if mask is None else mask if mask.dim() == 4 else mask != 0
        packing = slots.new_zeros(0) if begins is None else begins
        inputs = {"tokens": x, "masks": hidden, "positions": positions, "packings": packing}
        weights = slots.new_zeros(0)
        if shared is not None and not torch.compiler.is_compiling():
            weights = shared.checksum(model, group.device)
        require_alike(group, weights=weights, **inputs, caches=slots[:1])
        if has_hooks(model.embed_tokens):  # which may add noise
            step.comparers = group
    # transformers takes a mask of four dimensions to be ready, and so makes none.
    no_mask = slots.new_empty(0, 0, 0, 0)
    return (), arguments | {
        "attention_mask": no_mask,
        "position_ids": positions,
        "samebits_step": step,
    }


def mask_for_static_cache(attention_mask: Tensor | None, **arguments: Any) -> Tensor | None:
    """`generate` asks for this before each step. One width for all steps means one compilation. If
    every layer has a window, a text can outgrow the cache, and the width goes up by its size."""
    if attention_mask is None:
        return None
    room = max(getattr(layer, "max_cache_len", 1) for layer in cache_in(arguments).layers)
    return F.pad(attention_mask, (0, -attention_mask.shape[1] % room))
