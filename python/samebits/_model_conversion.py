"""What `samebits.transformers.convert` does to a model."""

import copy
import functools
import warnings
from typing import Any, NoReturn

import torch

from . import _model_inputs, _model_layers, _model_refusals
from ._group import Group
from ._launch import launched_group
from ._model_modules import become, unwrapped
from ._model_rope import Rope
from ._model_step import require_alike


def _chosen_shards(config: Any, group: Group | None, shards: int | None) -> int:
    saved = getattr(config, "samebits_shards", None)
    if shards is None and saved is None and group is not None:
        _model_refusals.refuse(
            "with a group, give shards; one that followed the world size would change the bits"
        )
    if shards is None and saved is not None and type(saved) is not int:
        _model_refusals.refuse(f"the config has samebits_shards={saved!r}; expected an integer")
    return shards if shards is not None else 1 if saved is None else saved


def _record_shards(model: Any, shards: int) -> None:
    """In a copy of the config, which other models may share."""
    shared = model.base_model.config
    if (saved := getattr(shared, "samebits_shards", None)) not in (None, shards):
        warnings.warn(
            f"convert: the model was saved with shards={saved!r}, so with shards={shards} its "
            "logits have other bits than they had",
            stacklevel=4,
        )
    own = copy.copy(shared)
    own.samebits_shards = shards
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def _is_tied(model: Any) -> bool:
    """Moving a model to the meta device is enough to untie it."""
    head = getattr(model, "lm_head", None)
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return False
    ours, theirs = head.weight, model.get_input_embeddings().weight
    if ours is theirs or (ours.is_meta and theirs.is_meta):
        return True
    return (
        type(ours) is torch.nn.Parameter and ours.device == theirs.device and ours.is_set_to(theirs)
    )


def _note_tie(model: Any, *_: object) -> None:
    model._samebits_was_tied = _is_tied(model)


def _tie_again(model: Any, outcome: Any) -> None:
    """After `load_state_dict`, which with `assign=True` gives each name its own parameter."""
    head, embeddings = unwrapped(model.lm_head), unwrapped(model.get_input_embeddings())
    ours, theirs = head.weight, embeddings.weight
    if not model.config.tie_word_embeddings or ours.shape != theirs.shape:
        return
    missing = [
        key
        for key in outcome.missing_keys
        if key.endswith(("lm_head.weight", "embed_tokens.weight"))
    ]
    if len(missing) == 1 and model._samebits_was_tied:  # a checkpoint file has a tied weight once
        outcome.missing_keys.remove(missing[0])
        head.weight = embeddings.weight = theirs if missing[0].endswith("lm_head.weight") else ours
    elif (
        ours is not theirs
        and not (ours.is_meta or theirs.is_meta)
        and torch.equal(ours.to(theirs.device), theirs)
    ):
        head.weight = theirs


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: this rank has only its part of the model; save its state_dict() instead"
    )


def _no_shape() -> None:
    """Has a static cache take its shape from the first keys, whose heads are this rank's."""


def _generate_alike(generate: Any, group: Group, *arguments: Any, **options: Any) -> Any:
    """Its steps may be graphs, in which ranks do not compare their tokens."""
    result = generate(*arguments, **options)
    tokens = getattr(result, "sequences", result)
    if isinstance(tokens, torch.Tensor):
        require_alike(group, tokens=tokens)
    return result


def convert(model: Any, group: Group | None, shards: int | None) -> None:
    model = unwrapped(model)
    _model_refusals.check_architecture(model)
    base, config = model.base_model, model.base_model.config
    shards = _chosen_shards(config, group, shards)
    _model_refusals.check_shards(config, shards, 1 if group is None else group.world_size)
    peers = group if group is not None and group.world_size > 1 else None
    device = base.embed_tokens.weight.device
    rope = Rope(config, _model_refusals.head_size(config), device)
    _model_refusals.check_modules(model, rope, peers is not None)

    _record_shards(model, shards)
    for layer in base.layers:
        _model_layers.convert_layer(layer, _model_layers.LAYERS[type(base)], peers, shards)
    _model_layers.convert_norm(base.norm)
    become(unwrapped(base.rotary_emb), rope)
    for name in "inv_freq", "original_inv_freq":
        delattr(unwrapped(base.rotary_emb), name)
    base.register_forward_pre_hook(
        functools.partial(_model_inputs.prepare, peers), with_kwargs=True
    )
    for head in _model_refusals.heads_of(model):
        _model_layers.convert_linear(head)
    if _is_tied(model):
        unwrapped(model.lm_head).weight = model.get_input_embeddings().weight
        model.register_load_state_dict_pre_hook(_note_tie)
        model.register_load_state_dict_post_hook(_tie_again)
    model.create_masks_for_generate = _model_inputs.mask_for_static_cache
    if peers is not None:
        model._get_static_cache_init_shape = _no_shape
        model.save_pretrained = _refuse_to_save
        if hasattr(model, "generate"):
            model.generate = functools.partial(_generate_alike, model.generate, peers)
    if group is not None and group is launched_group() and hasattr(model, "generation_config"):
        # The CUDA graphs that `generate` would have the compiler make work on one thread only.
        model.generation_config.disable_compile = True
    if group is not None and device.type != "meta":
        model.to(group.device)
