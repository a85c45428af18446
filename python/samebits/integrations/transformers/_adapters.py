"""Finds peft's layers in a model, before it is converted or after. peft is imported only if there
are any."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from ._layers import Embedding


def is_adapter(module: Any) -> bool:
    """Whether it is one that samebits has not taken over."""
    return type(module).__module__.startswith("peft.tuners.") and hasattr(module, "base_layer")


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Its layers keep their adapters."""
    is_wrapped = any(kind.__module__ == "peft.peft_model" for kind in type(model).__mro__)
    return model.get_base_model() if is_wrapped else model


def in_use(module: Any) -> Any:
    """For one of peft's `modules_to_save`, the copy or the original, whichever a call would run."""
    if not hasattr(module, "original_module"):
        return module
    if not hasattr(module, "modules_to_save") or hasattr(module, "token_adapter"):
        raise RuntimeError(f"samebits: peft's {type(module).__name__} has no whole weight to give")
    names = [] if module.disable_adapters else module.active_adapters
    copies = [module.modules_to_save[name] for name in names if name in module.modules_to_save]
    return copies[0] if copies else module.original_module


def _on_registration(parent: Any, name: str, module: Any) -> None:
    """peft has no way for a layer to say how it is to be adapted, so this sees each module that is
    put into another."""
    if is_adapter(module):
        base = module.base_layer
        if isinstance(base, Embedding) or getattr(base, "_samebits_converted", False):
            from . import _lora

            _lora.take_over(name, module)


register_module_module_registration_hook(_on_registration)


@contextlib.contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """Meanwhile the model has the layers that its adapters wrap. Putting an adapter back around a
    layer that has been converted takes it over."""
    found = [
        (parent, name, module)
        for parent in model.modules()
        for name, module in parent.named_children()
        if is_adapter(module)
    ]
    for _, name, module in found:
        from . import _lora

        _lora.check(name, module)
    try:
        for parent, name, module in found:
            setattr(parent, name, module.base_layer)
        yield
    finally:
        for parent, name, module in found:
            setattr(parent, name, module)
