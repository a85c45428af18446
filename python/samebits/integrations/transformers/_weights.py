"""Keeps transformers' ways of tying, resizing and initializing weights right after conversion."""

import functools
from typing import Any

import torch
from transformers import initialization

from ..._torch_compat import unwrapped
from ...nn import RMSNorm
from ._layers import convert_linear, is_parallel
from ._override import Override
from ._stock import decoder_of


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


def _set_head(model: Any, new_embeddings: Any) -> None:
    """`resize_token_embeddings` makes a new head, which would run on PyTorch's kernels."""
    if type(new_embeddings) is torch.nn.Linear:
        convert_linear(new_embeddings)
        old = unwrapped(getattr(model, "lm_head", None))
        for name in "_compute_dtype", "_out_dtype", "_samebits_converted":
            setattr(new_embeddings, name, getattr(old, name, None))
    type(model).set_output_embeddings(model, new_embeddings)


def _undivided(module: Any) -> Any:
    """One of its kind, with room for the whole of each parameter."""
    if isinstance(module, torch.nn.Linear):
        whole = torch.nn.Linear(module.in_features, module.out_features, False, "meta")
    else:
        whole = object.__new__(type(module))
        torch.nn.Module.__init__(whole)
    for name, own in module.named_parameters():
        setattr(whole, name, torch.nn.Parameter(own.new_empty(module._whole_shape(own))))
    return whole


def _initialize(stock: Any, module: Any) -> None:
    """Ranks have one seed, so each draws the whole layer, or all would get the same part."""
    if not is_parallel(module):
        stock(module)
        return
    whole = _undivided(module)
    stock(whole)
    for name, parameter in module.named_parameters():
        if not getattr(parameter, "_is_hf_initialized", False):
            parameter.detach().copy_(module.local_slice(getattr(whole, name).detach()))


def _initialize_around_zero(owner: Any, module: Any) -> None:
    """transformers may know a zero-centered RMSNorm only by the class that it no longer has."""
    if not (isinstance(module, RMSNorm) and module.zero_centered):
        type(owner)._init_weights(owner, module)
        return
    for parameter in module.parameters(recurse=False):
        initialization.zeros_(parameter)


def adapt(model: Any, is_divided: bool) -> None:
    if _is_tied(model):
        unwrapped(model.lm_head).weight = model.get_input_embeddings().weight
        model.register_load_state_dict_pre_hook(_note_tie)
        model.register_load_state_dict_post_hook(_tie_again)
    model.set_output_embeddings = Override(model, _set_head)
    for owner in {model, model.base_model, decoder_of(model)}:
        if unwrapped(decoder_of(model).norm).zero_centered and "_init_weights" not in vars(owner):
            owner._init_weights = Override(owner, _initialize_around_zero)
        if is_divided:
            owner._init_weights = functools.partial(_initialize, owner._init_weights)
