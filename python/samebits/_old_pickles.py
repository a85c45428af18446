"""Opens objects that 0.1 pickled whole, as `torch.save(layer)` does.

A pickle names the private module of each class. These stand-ins lead to today's classes.
"""

import functools
import importlib
import sys
import types
from typing import Any

import torch

_INPUTS, _LAYERS = "integrations.transformers._inputs", "integrations.transformers._layers"


def _current(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f".{module}", __package__), name)


def _allow_adapters(module: torch.nn.Module) -> None:
    _current(_LAYERS, "mark_for_adapters")(module)


class _OldAttention(torch.nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = _current(_LAYERS, "Attention")
        self.__setstate__(state | {"scaling": state["head_dim"] ** -0.5, "use_rope": True})
        _allow_adapters(self)


class _OldMlp(torch.nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = _current("models._mlp", "Mlp")
        self.__setstate__(state)
        self.act_fn = _current("models._mlp", "SiLU")()
        _allow_adapters(self)


def _old_prepare(*arguments: Any) -> Any:
    return _current(_INPUTS, "prepare")(None, *arguments)


# Each old module's names, with what they now are or the module that has them.
_MOVED: dict[str, dict[str, Any]] = {
    "_compat_fp8": dict.fromkeys(
        ("GroupShape", "QuantizedActivation", "ReLUSquaredActivation", "QuantFP8"), "compat._fp8"
    ),
    "_linear_layers": {"Linear": "nn"},
    "_model_inputs": {"prepare": _old_prepare, "mask_for_static_cache": _INPUTS},
    "_model_layers": {"Attention": _OldAttention, "Mlp": _OldMlp}
    | {f"{family}DecoderLayer": _LAYERS for family in ("Llama", "Qwen2", "Qwen3")},
    "_model_rope": {"Rope": "models._rope"},
    "_quantized": {"Quantized": "ops._quantized"},
}


def _find(names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return _current(names[name], name) if isinstance(names[name], str) else names[name]


for _old, _names in _MOVED.items():
    _module = sys.modules[f"{__package__}.{_old}"] = types.ModuleType(f"{__package__}.{_old}")
    vars(_module)["__getattr__"] = functools.partial(_find, _names)
