"""A model's parts, and what about each could explain a difference."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._mode._switch import is_on
from .._torch_compat import has_hooks, saved_buffers, unwrapped
from ..integrations.transformers._gather import undivided
from ..models._fp8._stored import Stored
from ..nn._state import reshard
from . import _digest

# What a config says of saving, generating, and of what each module says for itself.
_IDLE = re.compile(
    r"_.*|architectures|.*_token_id|dtype|output_.*|quantization_config|return_dict|"
    r"samebits_(shards|quant)|transformers_version|use_cache"
)


def inner_model(model: torch.nn.Module) -> Any:
    """transformers' model inside whatever wraps it, or else the model itself."""
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix")), model)


def parts_of(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """By the names that they had before they were wrapped or adapted."""
    yield name, (module := unwrapped(module))
    if not hasattr(module, "merged_weight"):
        for child, own in module.named_children():
            yield from parts_of(own, f"{name}.{child}" if name else child)


def _tensors_of(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Whole, and as a sampler would be sent them."""
    if isinstance(module, Stored):
        yield from module.whole_state().items()
        return
    stand_ins = {"weight": module.merged_weight()} if hasattr(module, "merged_weight") else {}
    module = module.base_layer if stand_ins else module
    for name, own in (*module.named_parameters("", False), *saved_buffers(module).items()):
        yield name, undivided(module, stand_ins.get(name, own))


@torch.no_grad()
def weights_of(model: Any) -> dict[str, dict[str, str]]:
    """fp32 masters have a digest in the type that the model computes in, too."""
    reshard(model)
    parts = list(parts_of(inner_model(model)))
    computed = {getattr(module, "_compute_dtype", None) for _, module in parts} - {None}
    found = {}
    for path, module in parts:
        for name, whole in _tensors_of(module):
            dtypes = {whole.dtype, *computed} if whole.dtype == torch.float32 else {whole.dtype}
            found[f"{path}.{name}".lstrip(".")] = {
                str(dtype): f"{_digest.of_tensor(whole.to(dtype)).item() % 2**64:016x}"
                for dtype in (() if whole.is_meta else dtypes)
            }
    return found


def _is_ours(module: Any) -> bool:
    return bool(getattr(module.forward, "__module__", "").startswith("samebits."))


def facts_of(module: Any) -> dict[str, Any]:
    """To be asked before the trace's own hooks are on it."""
    base = module.base_layer if hasattr(module, "merged_weight") else module
    recipe, kind = getattr(base, "recipe", None), type(module)
    quant = getattr(base, "quant", None) if recipe is None else f"{recipe.weight}, x by {recipe.x}"
    shards = getattr(base, "shards", 1)
    return {
        "class": f"{kind.__module__.partition('.')[0]}'s {kind.__name__}",
        "is_covered": _is_ours(module),
        "has_hooks": has_hooks(module),
        "mode": is_on(),
        "shards": shards if isinstance(shards, int) else 1,
        "quant": quant if isinstance(quant, str) else None,
    }


def config_of(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        return {}
    fields = config.get_text_config().to_dict()  # type: ignore[union-attr]
    kept = {name: value for name, value in fields.items() if not _IDLE.fullmatch(name)}
    return dict(json.loads(json.dumps(kept, default=str)))
