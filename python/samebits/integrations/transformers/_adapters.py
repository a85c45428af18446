"""Finds peft's layers in a model, before it is converted or after. peft is imported only if there
are any."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from ...distributed._group import Group
from . import _layers, _saving

# On a dictionary of peft's copies, for those that are added later.
_ORIGINAL = "_samebits_original"


def is_adapter(module: Any) -> bool:
    """Whether it is one that samebits has not taken over."""
    return type(module).__module__.startswith("peft.tuners.") and hasattr(module, "base_layer")


def is_peft_model(model: Any) -> bool:
    return any(k.__module__ in ("peft.peft_model", "peft.mixed_model") for k in type(model).__mro__)


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Its layers keep their adapters."""
    if not is_peft_model(model):
        return model
    is_mixed = not hasattr(type(model), "get_base_model")
    return model.base_model.model if is_mixed else model.get_base_model()


def _has_copies(module: Any) -> bool:
    """Whether it is one of peft's `modules_to_save`."""
    is_pefts = type(module).__module__.startswith("peft.")
    return is_pefts and hasattr(module, "original_module") and hasattr(module, "modules_to_save")


def in_use(module: Any) -> Any:
    """For one of peft's `modules_to_save`, the copy or the original, whichever a call would run."""
    if not _has_copies(module):
        return module
    names = [] if module.disable_adapters else module.active_adapters
    copies = [module.modules_to_save[name] for name in names if name in module.modules_to_save]
    return copies[0] if copies else module.original_module


def _is_to_be_taken(module: Any, is_ours: Callable[[Any], bool]) -> bool:
    """`is_ours` says which embeddings are. peft's trainable tokens only replace rows."""
    if not is_adapter(module):
        return False
    if not isinstance(module.base_layer, torch.nn.Embedding):
        return True
    return is_ours(module.base_layer) and "trainable_tokens" not in type(module).__module__


def _is_ours(module: Any) -> bool:
    return any(type(part).__module__.startswith("samebits.") for part in module.modules())


def _convert_copy(copy: Any, original: Any) -> None:
    """It may be older than the conversion. And for a tied head, peft makes a new layer."""
    if not _is_ours(copy):
        _layers.convert_like(copy, original)


def _on_registration(parent: Any, name: str, module: Any) -> None:
    """peft has no way for a layer to say how it is to be adapted, so this sees each module that is
    put into another."""
    if _is_to_be_taken(module, lambda table: type(table) is _layers.Embedding):
        if getattr(module.base_layer, "_samebits_converted", False):
            from . import _lora

            _lora.take_over(parent, name, module)
    elif _has_copies(module) and _is_ours(module.original_module):
        vars(module.modules_to_save)[_ORIGINAL] = module.original_module
        for copy in module.modules_to_save.values():
            _convert_copy(copy, module.original_module)
    elif _ORIGINAL in vars(parent):
        _convert_copy(module, vars(parent)[_ORIGINAL])
    elif name == "base_model" and is_peft_model(parent) and _saving.is_divided(module):
        _saving.guard_adapters(parent)


register_module_module_registration_hook(_on_registration)


@contextlib.contextmanager
def set_aside(model: Any, peers: Group | None) -> Iterator[None]:
    """Meanwhile the model has the modules that peft's wrap. Putting one of peft's back around a
    module that has been converted takes it over."""
    found = [
        (parent, name, module)
        for parent in model.modules()
        for name, module in parent.named_children()
        if _has_copies(module) or _is_to_be_taken(module, _layers.is_stock_embedding)
    ]
    for _, name, module in found:
        if is_adapter(module):
            from . import _lora

            _lora.check(name, module, peers)
    try:
        for parent, name, module in found:
            inner = module.original_module if _has_copies(module) else module.base_layer
            setattr(parent, name, inner)
        yield
    finally:
        for parent, name, module in found:
            setattr(parent, name, module)
