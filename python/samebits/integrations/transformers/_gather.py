"""A model's whole tensors, from the parts that ranks and FSDP2 hold."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch_compat import WRAPPER_NAMES, unwrapped
from ...models._fp8._stored import Stored
from ...models._multimodal import is_for_images
from ...models._sparse_mlp import Router
from ...nn._divisible import is_part
from ...nn._state import reshard, whole
from ._adapters import in_use, is_adapter, is_peft_model, without_peft

_NO_IMAGES = "no image reaches it, so leave it out with exclude_modules='.*(vision_tower|visual).*'"


def undivided(module: Any, own: Any) -> Any:
    if not isinstance(own, Tensor):
        return own
    if isinstance(module, Stored) or not is_part(module, own):
        return whole(own.detach())
    if module.quant is not None:
        raise RuntimeError("full_state_dict: a layer is both quantized and divided among ranks")
    return module._gathered_whole(whole(own.detach()))


def _without_replicas(model: Any) -> Any:
    model = unwrapped(model)
    is_wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return unwrapped(model.module) if is_wrapped else model


def _stored(model: Any) -> Iterator[tuple[str, Any, Any]]:
    modules = model.named_modules(remove_duplicate=False)
    owners = {WRAPPER_NAMES.sub("", f"{name}.").rstrip("."): module for name, module in modules}
    whole_state = functools.lru_cache(1)(Stored.whole_state)
    for name, own in model.state_dict(keep_vars=True).items():
        name = WRAPPER_NAMES.sub("", name)
        path, _, key = name.rpartition(".")
        owner = owners.get(path)
        yield name, owner, whole_state(owner)[key] if isinstance(owner, Stored) else own


def _merged_in(module: Any, prefix: str, text_only: bool = False) -> Iterator[tuple[str, Any, Any]]:
    if text_only and is_for_images(prefix):
        return
    module, stand_ins = in_use(unwrapped(module)), {}
    if is_adapter(module) or hasattr(module, "original_module"):
        way_out = _NO_IMAGES if is_for_images(prefix) else "use LoRA or modules_to_save"
        raise RuntimeError(
            f"samebits: {prefix[:-1]} is peft's {type(module).__name__}, which has no merged "
            f"weight to give; {way_out}"
        )
    if hasattr(module, "merged_weight"):
        with torch.no_grad():
            stand_ins["weight"] = module.merged_weight()
        module = module.base_layer
    is_stored = isinstance(module, Stored)
    for name, own in (
        module.whole_state().items() if is_stored else module.named_parameters("", False)
    ):
        yield prefix + name, module, stand_ins.get(name, own)
    if isinstance(module, Router):
        yield from ((prefix + name, module, own) for name, own in module.named_buffers())
    for name, child in module.named_children():
        yield from _merged_in(child, f"{prefix}{name}.", text_only)


def _require_tie(model: Any) -> None:
    """A sampler with this config has one tensor for both, and would keep either without a word."""
    if not (hasattr(model, "lm_head") and model.config.tie_word_embeddings):
        return
    pair = model.lm_head, model.get_input_embeddings()
    head, table = (next(_merged_in(module, "the tied weight."))[2] for module in pair)
    if head is table or head.is_meta:
        return
    narrowest = min(head.dtype, table.dtype, key=lambda dtype: dtype.itemsize)
    if not torch.equal(whole(head).to(narrowest), whole(table).to(narrowest)):
        raise RuntimeError(
            "samebits: the config has tie_word_embeddings=True, but the head and the embeddings "
            "now differ. Adapt neither, or put both in modules_to_save with "
            "ensure_weight_tying=True, or untie them in the trainer and the sampler"
        )


def _merged(model: Any, text_only: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """By the names that the model had before peft adapted it."""
    if is_peft_model(model) and any(c.is_prompt_learning for c in model.peft_config.values()):
        raise RuntimeError("samebits: peft's learned prompts cannot be merged into weights")
    model = without_peft(model)
    _require_tie(model)
    return _merged_in(model, "", text_only)


def sampler_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """One at a time, with adapters merged, and a tied weight once."""
    reshard(model)
    seen = set()
    for name, module, own in _merged(_without_replicas(model), text_only=True):
        if own in seen:
            continue
        if isinstance(own, torch.nn.Parameter):  # a merged weight must not be kept alive
            seen.add(own)
        yield name, undivided(module, own)


def full_state_dict(model: Any, merged: bool) -> dict[str, Any]:
    reshard(model)
    model = _without_replicas(model)
    state: dict[str, Any] = {}
    tied: dict[Tensor, Any] = {}
    for name, module, own in _merged(model) if merged else _stored(model):
        is_parameter = isinstance(own, torch.nn.Parameter)
        if is_parameter and own in tied:
            state[name] = tied[own]
            continue
        value = undivided(module, own)
        has_values = isinstance(value, Tensor) and not value.is_meta
        state[name] = value.to("cpu", copy=True) if has_values else value
        if is_parameter:
            tied[own] = state[name]
    return state
