"""Changes what a module computes and keeps the object, and so the hooks, attributes and wrappers
that a user has put on it."""

from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.nn.modules import module as modules

_EVERY_MODULES = frozenset(vars(torch.nn.Module()))


def unwrapped(module: Any) -> Any:
    """Without PyTorch's wrappers for checkpointing, offloading and compiling."""
    if isinstance(module, ActivationWrapper):
        return unwrapped(module._checkpoint_wrapped_module)
    return unwrapped(module._orig_mod) if isinstance(module, OptimizedModule) else module


def has_hooks(module: Any) -> bool:
    """Of its own, that see what it is called with or what it gives."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_watched(module: Any, kind: type) -> bool:
    """Whether it has to be called as transformers would, and not fused with its neighbour."""
    return (
        type(module) is not kind
        or has_hooks(module)
        or bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)
    )


def become(module: torch.nn.Module, model: torch.nn.Module) -> None:
    """Gives `module` the class of `model`, with its settings, parameters and buffers."""
    module.__class__ = type(model)
    vars(module).update({k: v for k, v in vars(model).items() if k not in _EVERY_MODULES})
    for name, parameter in model._parameters.items():
        earlier = module._parameters.get(name)
        if parameter is not None and earlier is not None and parameter is not earlier:
            vars(parameter).update(vars(earlier))
        module._parameters[name] = parameter
    module._buffers.update(model._buffers)
