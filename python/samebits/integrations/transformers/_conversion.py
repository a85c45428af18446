"""What `samebits.transformers.convert` does to a model."""

import copy
import functools
import warnings
from typing import Any

import torch

from ..._torch_compat import become, unwrapped
from ...distributed._group import Group
from ...distributed._launch import launched_group
from ...models._description import Family
from ...models._layout import Layout
from ...models._rope import rope_of
from ...models._support import checked_layers
from . import (
    _adapters,
    _causal_lm,
    _fp8,
    _inputs,
    _layers,
    _loss,
    _multimodal,
    _refusals,
    _saving,
    _seeds,
    _weights,
)
from ._drift import SharedWeights
from ._step import require_alike
from ._stock import decoder_of


def _chosen_shards(config: Any, group: Group | None, shards: int | None) -> int:
    saved = getattr(config, "samebits_shards", None)
    if shards is None and saved is None and group is not None:
        _refusals.refuse(
            "with a group, give shards; one that followed the world size would change the bits"
        )
    if shards is None and saved is not None and type(saved) is not int:
        _refusals.refuse(f"the config has samebits_shards={saved!r}; expected an integer")
    return shards if shards is not None else 1 if saved is None else saved


def _record_shards(model: Any, shards: int) -> None:
    """In a copy of the config, which other models may share."""
    shared, outer = decoder_of(model).config, model.base_model.config
    if (saved := getattr(shared, "samebits_shards", None)) not in (None, shards):
        warnings.warn(
            f"convert: the model was saved with shards={saved!r}, so with shards={shards} its "
            "logits have other bits than they had",
            stacklevel=4,
        )
    copies = {id(config): copy.copy(config) for config in (shared, outer)}
    copies[id(shared)].samebits_shards = shards
    if outer is not shared:
        copies[id(outer)].text_config = copies[id(shared)]
    for module in model.modules():
        if (own := copies.get(id(vars(module).get("config")))) is not None:
            module.config = own


def _check_precision(model: Any, compute: torch.dtype | None, head: torch.dtype | None) -> None:
    if compute not in (None, torch.bfloat16, torch.float16):
        _refusals.refuse(f"compute_dtype={compute!r}; expected torch.bfloat16 or torch.float16")
    if head not in (None, torch.float32):
        _refusals.refuse(f"head_dtype={head!r}; expected torch.float32, or None for the model's")
    if head is not None and not hasattr(model, "lm_head"):
        _refusals.refuse(f"head_dtype={head}, but {type(model).__name__} has no lm_head")


def _generate_alike(generate: Any, group: Group, *arguments: Any, **options: Any) -> Any:
    """Its steps may be graphs, in which ranks do not compare their tokens."""
    result = generate(*arguments, **options)
    tokens = getattr(result, "sequences", result)
    if isinstance(tokens, torch.Tensor):
        require_alike(group, tokens=tokens)
    return result


def _convert_modules(model: Any, family: Family, peers: Group | None, shards: int) -> None:
    base = decoder_of(model)
    config = base.config
    layout, device = Layout(peers, shards, "meta"), base.embed_tokens.weight.device
    specs = checked_layers("convert", family, config, layout)
    rope = rope_of("convert", config, specs, device)
    # Layers may have been added or dropped since the config was written.
    specs = (specs + specs[-1:] * len(base.layers))[: len(base.layers)]
    _refusals.check_modules(model, family, specs, peers is not None)

    _layers.convert_layers(base.layers, family, specs, layout)
    _layers.convert_embeddings(base.embed_tokens)
    _layers.convert_norm(base.norm, specs[-1])
    stock = unwrapped(base.rotary_emb)
    for name in [
        name for name, _ in stock.named_buffers(remove_duplicate=False) if name.endswith("inv_freq")
    ]:
        delattr(stock, name)
    become(stock, rope)
    for head in _refusals.heads_of(model):
        _layers.convert_linear(head)
    _layers.mark_for_adapters(model)
    _weights.adapt(model, peers is not None)


def convert(
    model: Any,
    group: Group | None,
    shards: int | None,
    compute_dtype: torch.dtype | None,
    head_dtype: torch.dtype | None,
    quant: str | None,
) -> None:
    outer = unwrapped(model)
    model = _adapters.without_peft(outer)
    family = _refusals.checked_family(model)
    base = decoder_of(model)
    shards = _chosen_shards(base.config, group, shards)
    _check_precision(model, compute_dtype, head_dtype)
    peers = group if group is not None and group.world_size > 1 else None
    with _fp8.quantizing(model, base, family, shards, quant):
        with _adapters.set_aside(model, peers):
            _convert_modules(model, family, peers, shards)
        _record_shards(model, shards)
        _layers.set_precision(model, compute_dtype, head_dtype)
    _inputs.record_settings(base)
    shared = None if peers is None else SharedWeights(model)
    prepare = functools.partial(_inputs.prepare, peers, shared=shared)
    base.register_forward_pre_hook(prepare, with_kwargs=True)
    if base is not model.base_model:
        _multimodal.adapt(model.base_model)
    _causal_lm.adapt(model, family)
    _loss.adapt(model)
    _seeds.adapt(model)
    model.create_masks_for_generate = _inputs.mask_for_static_cache
    if peers is not None:
        model._get_static_cache_init_shape = _layers.no_cache_shape
        _saving.guard_model(model)
        if outer is not model:
            _saving.guard_adapters(outer)
        if hasattr(model, "generate"):
            model.generate = functools.partial(_generate_alike, model.generate, peers)
    if group is not None and group is launched_group() and hasattr(model, "generation_config"):
        # The CUDA graphs that `generate` would have the compiler make work on one thread only.
        model.generation_config.disable_compile = True
    if group is not None and not base.embed_tokens.weight.is_meta:
        model.to(group.device)
